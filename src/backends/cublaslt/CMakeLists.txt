narrowbit_vendor_component(cublaslt backend.cpp matmul.cpp passes.cu plan.cpp requirements.cpp slabs.cpp)
