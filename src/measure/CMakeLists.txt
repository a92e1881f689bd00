narrowbit_component(measure
  array.cpp attention_views.cpp bench.cpp cases.cpp check.cpp comparison.cpp explain.cpp fixture.cpp fixture_attention.cpp
  fixture_experts.cpp fixture_linear.cpp fixture_quantize.cpp fixture_transform.cpp model.cpp model_config.cpp model_targets.cpp
  pool.cpp request.cpp spaces.cpp spaces_experts.cpp spaces_transform.cpp suites.cpp targets.cpp timer.cpp tune.cpp workload.cpp)
target_link_libraries(narrowbit_measure PUBLIC OpenMP::OpenMP_CXX)
