narrowbit_component(reference attention.cpp experts.cpp linear.cpp quantize.cpp transform.cpp)
