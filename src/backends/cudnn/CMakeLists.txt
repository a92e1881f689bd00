narrowbit_vendor_component(cudnn backend.cpp graph.cpp passes.cu requirements.cpp)

# The frontend is large and mostly builds graphs, once each, so it is optimized lightly.
set_source_files_properties(graph.cpp PROPERTIES
  COMPILE_DEFINITIONS "NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING;CUDNN_FRONTEND_SKIP_JSON_LIB;NV_CUDNN_FRONTEND_DISABLE_LOGGING"
  COMPILE_OPTIONS -O1)
