narrowbit_vendor_component(cublaslt backend.cpp matmul.cpp passes.cu requirements.cpp)
