narrowbit_component(reference attention.cpp linear.cpp quantize.cpp transform.cpp)
