narrowbit_component(core text.cpp)
