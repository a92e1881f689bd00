// The named sets of problems that the project's speed is judged on.
#include <algorithm>

#include "core/error.hpp"
#include "core/names.hpp"
#include "measure/targets.hpp"

namespace nb::measure {
namespace {

struct Shape {
  std::string_view fields;
  std::string_view label;
};
using Shapes = std::vector<Shape>;

struct Suite {
  std::string name;
  std::string start;  // of every problem
  Shapes shapes;
};

void add_attention(std::vector<Suite>& all) {
  const Shapes long_ones{{"heads=24 queries=4608 keys=4608 dim=128", "FLUX.1"},
                         {"batch=2 heads=38 queries=4429 keys=4429 dim=64", "SD3.5 large"},
                         {"heads=12 queries=32760 keys=32760 dim=128", "Wan 480p"},
                         {"heads=32 kv_heads=8 queries=8192 keys=8192 dim=128 causal=1", "Llama prefill"},
                         {"heads=12 queries=32760 keys=512 dim=128", "Wan cross"}};
  Shapes every = long_ones;
  every.push_back({"batch=64 heads=12 queries=197 keys=197 dim=64", "ViT-B"});
  every.push_back({"batch=16 heads=32 kv_heads=8 queries=1 keys=8192 dim=128", "Llama decode"});
  all.push_back({"attention-exact", "attention", every});
  for (const std::string recipe : {"int8", "fp8", "mxfp8"}) {
    all.push_back({"attention-" + recipe, "attention recipe=" + recipe, long_ones});
  }
  all.push_back(
      {"attention-auto", "attention recipe=int8 audited=1", {long_ones.begin(), long_ones.begin() + 3}});
  all.push_back(
      {"attention-packed",
       "attention packed=1",
       {{"batch=64 heads=32 kv_heads=8 queries=2048 keys=2048 dim=128 causal=1", "Llama prefill"}}});
  all.push_back({"attention-paged",
                 "attention page=16 kv_lengths=1 heads=32 kv_heads=8 keys=8192 dim=128",
                 {{"batch=16 queries=1 e4m3_cache=0,1", "Llama decode"},
                  {"queries=1024 causal=1 align=bottom_right", "Llama chunk"}}});
  all.push_back({"attention-blocks",
                 "attention query_block=128 recipe=exact,int8",
                 {{"heads=12 queries=32768 keys=32768 dim=128", "Wan 480p"}}});
  all.push_back(
      {"attention-few-queries", "attention", {{"heads=32 kv_heads=8 queries=1,2,4,8 keys=32768 dim=128"}}});
}

void add_linear(std::vector<Suite>& all) {
  const Shapes long_k{{"m=512 n=1024 k=19712,171712"}};
  const Shapes large{{"m=4608 n=3072,12288 k=3072"}, {"m=4608 n=3072 k=15360"}, {"m=32760 n=8960 k=1536"},
                     {"m=12608 n=2304 k=768"},       {"m=8192 n=8192 k=8192"},  {"m=4096 n=1280 k=8192"},
                     {"m=4096 n=28672 k=4096"}};
  const Shapes narrow{{"m=1,16,128 n=1280 k=8192"}};
  const Shapes wide{{"m=1,16,128 n=28672 k=4096"}, {"m=16 n=4096 k=14336"}};
  const Shapes narrow_decode{{"m=1,16 n=1280 k=8192"}};
  const Shapes wide_decode{{"m=1,16 n=28672 k=4096"}, {"m=16 n=4096 k=14336"}};
  const auto add = [&](const std::string& name, const std::string& operands,
                       std::initializer_list<std::pair<const char*, Shapes>> groups) {
    for (const auto& [group, shapes] : groups)
      all.push_back({name + "-" + group, "linear " + operands, shapes});
  };
  add("fp8-fast", "input=fp8_row weight=fp8_row accumulate=fast",
      {{"long-k", long_k}, {"large", large}, {"narrow", narrow}, {"wide", wide}});
  add("fp8-precise", "input=fp8_row weight=fp8_row", {{"long-k", long_k}, {"large", large}});
  add("fp8-block", "input=fp8_group weight=fp8_block", {{"large", large}});
  add("mxfp4", "input=mxfp4 weight=mxfp4 accumulate=fast",
      {{"large", large}, {"narrow", narrow}, {"wide", {{"m=128 n=28672 k=4096"}}}});
  add("mxfp8", "input=mxfp8 weight=mxfp8 accumulate=fast", {{"large", large}});
  add("int8", "input=int8_row weight=int8_row", {{"large", large}});
  add("default", "weight=int8_row+h128 input_format=int8_row",
      {{"large", {{"m=4608 n=12288 k=3072"}, {"m=4096 n=14336 k=4096"}, {"m=512 n=3072 k=3072"}}}});
  add("default", "weight=int8_row+h128 input_format=int8_row",
      {{"branch", {{"m=4608 n=3072 k=3072 rank=0,32"}}}});
  add("4bit", "weight=uint4_group:64+bf16+h128 input_format=int8_row",
      {{"large", {{"m=32,128,256,512,4096 n=14336 k=4096"}}}});
  add("default", "weight=int8_row+h128", {{"narrow", narrow_decode}, {"wide", wide_decode}});
  for (const auto& [name, format] : {std::pair{"mxfp4", "mxfp4"},
                                     {"int4", "int4_group"},
                                     {"uint4", "uint4_group:64+bf16"},
                                     {"nvfp4", "nvfp4"},
                                     {"int8", "int8_row"},
                                     {"fp8", "fp8_row"}}) {
    add(text("weight-{}", name), text("weight={}", format),
        {{"large", large}, {"narrow", narrow_decode}, {"wide", wide_decode}});
  }
}

void add_experts(std::vector<Suite>& all) {
  const Shapes few{{"tokens=1,16,128 experts=128 top=8 outer=2048 inner=768", "Qwen3-30B"}};
  const Shapes many{{"tokens=4096 experts=128 top=8 outer=2048 inner=768", "Qwen3-30B"},
                    {"tokens=4096 experts=8 top=2 outer=4096 inner=14336", "Mixtral"}};
  all.push_back({"experts-few", "experts gate_up=int8_row+h128,int4_group,mxfp4,fp8_block", few});
  all.push_back({"experts-many", "experts gate_up=int8_row+h128 input_format=int8_row", many});
}

std::vector<Suite> suites() {
  std::vector<Suite> all;
  add_attention(all);
  add_linear(all);
  add_experts(all);
  for (const Format& format : all_formats()) {
    all.push_back({text("quantize-{}", name(format)),
                   text("quantize format={}", name(format)),
                   {{"rows=4608 columns=3072"}, {"rows=75600 columns=5120"}}});
  }
  all.push_back({"quantize-turned",
                 "quantize format=int8_row+h128",
                 {{"rows=4608 columns=3072"}, {"rows=75600 columns=5120"}}});
  all.push_back({"transform",
                 "transform format=fp8_row,int8_row+h128",
                 {{"rows=4608 columns=3072 norm=layer scale=bf16 shift=bf16", "FLUX.1"},
                  {"rows=32760 columns=1536 norm=layer scale=f32 shift=f32", "Wan"},
                  {"rows=12608 columns=1024 norm=layer norm_weight=bf16 norm_bias=bf16", "ViT-L"},
                  {"rows=4096 columns=4096 norm=rms norm_weight=bf16", "Llama"},
                  {"rows=4096 columns=14336 activation=silu multiplier=1", "Llama gate"}}});
  all.push_back({"rotate",
                 "rotate dim=128",
                 {{"heads=24 tokens=4608 norm=bf16 rope=f32", "FLUX.1"},
                  {"heads=12 tokens=32760 norm=bf16 across_heads=1 rope=f32", "Wan"},
                  {"heads=32 tokens=4096 rope=bf16 pairing=halves", "Llama"}}});
  all.push_back({"vulkan-linear",
                 "linear weight=int8_row,int4_group,mxfp4 input=f16",
                 {{"m=1,8,16,64,4096 n=4096 k=14336"}}});
  all.push_back(
      {"vulkan-attention", "attention dtype=f16", {{"heads=24 queries=4608 keys=4608 dim=128", "FLUX.1"}}});
  all.push_back({"cpu-linear",
                 "linear weight=int8_row,int4_group,mxfp4 input=f32 input_format=int8_group",
                 {{"m=1,16,256 n=4096 k=14336"}}});
  all.push_back({"cpu-attention", "attention dtype=f32", {{"heads=12 queries=1024 keys=1024 dim=64"}}});
  return all;
}

}  // namespace

std::vector<std::string> suite_names() {
  std::vector<std::string> names;
  for (Suite& suite : suites()) names.push_back(std::move(suite.name));
  return names;
}

std::vector<Target> suite_targets(const std::string& glob) {
  std::vector<Target> targets;
  for (const auto& [name, start, shapes] : suites()) {
    if (!matches({glob}, name)) continue;
    for (const auto& [fields, label] : shapes) {
      for (const AnyProblem& problem : expand_problem(text("{} {}", start, fields))) {
        targets.push_back({problem, std::string(label), name});
      }
    }
  }
  if (targets.empty())
    fail(NB_INVALID_VALUE, "no suite is named {}; `narrowbit info` lists them", in_quotes(glob));
  return targets;
}

}  // namespace nb::measure
