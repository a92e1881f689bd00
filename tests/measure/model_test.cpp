#include <gmock/gmock.h>

#include <random>

#include "core/error.hpp"
#include "core/text.hpp"
#include "measure/targets.hpp"
#include "support/errors.hpp"
#include "support/tuning_folder.hpp"

namespace nb::measure {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::string_view kSizes = R"("hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2)";
constexpr std::string_view kRest =
    R"("intermediate_size": 96, "num_key_value_heads": 2, "rms_norm_eps": 1e-05)";

class Models : public testing::Test {
 protected:
  // Each problem after its number of calls.
  std::vector<std::string> layers(const std::string& model) {
    request.model = model;
    std::vector<std::string> lines;
    for (const Target& target : model_targets(request, device))
      lines.push_back(text("{} {}", target.calls, to_text(target.problem)));
    return lines;
  }
  std::vector<std::string> of_file(const std::string& bytes) {
    folder.write("config.json", bytes);
    return layers(folder.path() / "config.json");
  }
  std::string error_with(const std::string& bytes) {
    return test::error_of([&] { of_file(bytes); });
  }
  // A small Llama. Of two equal keys the later counts, as in Python.
  static std::string llama(std::string_view more = "") {
    return text("{{{}, {}{}{}}}", kSizes, kRest, more.empty() ? "" : ", ", more);
  }

  test::TuningFolder folder;
  Device device;
  Request request{.backend = "cpu", .tokens = {8}, .dtype = "bf16", .weight_format = "none"};
};

TEST_F(Models, Llama70bOnEightRanks) {
  request.tp = 8;
  request.batch = 2;
  EXPECT_THAT(layers("Llama-3 70B"),
              ElementsAre("80 linear m=16 n=1024 k=8192", "160 linear m=16 n=128 k=8192",
                          "80 linear m=16 n=8192 k=1024", "160 linear m=16 n=3584 k=8192",
                          "80 linear m=16 n=8192 k=3584",
                          "80 attention batch=2 heads=8 kv_heads=1 queries=8 keys=8 dim=128 causal=1"));
  request.fused = true;
  EXPECT_THAT(layers("llama3-70b"),
              testing::IsSupersetOf({"80 linear m=16 n=1280 k=8192", "80 linear m=16 n=7168 k=8192"}));
}

TEST_F(Models, DiffusionModelsJoinTheirStreams) {
  request.tokens = {};
  EXPECT_THAT(layers("FLUX.1"),
              testing::IsSupersetOf({"76 linear m=4096 n=3072 k=3072 bias=bf16",
                                     "19 linear m=512 n=12288 k=3072 bias=bf16",
                                     "38 linear m=4608 n=3072 k=15360 bias=bf16",
                                     "57 attention heads=24 queries=4608 keys=4608 dim=128"}));
  EXPECT_THAT(layers("sd3.5-large"),
              testing::Contains("38 attention heads=38 queries=4429 keys=4429 dim=64"));
  EXPECT_THAT(layers("wan2.1-1.3b"),
              testing::IsSupersetOf({"30 linear m=32760 n=8960 k=1536 bias=bf16",
                                     "30 attention heads=12 queries=32760 keys=512 dim=128"}));
  EXPECT_THAT(layers("vit-b"), testing::Contains("12 attention heads=12 queries=197 keys=197 dim=64"));
  for (const std::string& name : model_names()) EXPECT_GE(layers(name).size(), 4) << name;
}

TEST_F(Models, AutomaticFormatsFollowTheDevice) {
  request = {.backend = "cpu", .tokens = {8}};
  EXPECT_EQ(of_file(llama())[0],
            "4 linear m=8 n=64 k=64 input=f32 weight=int8_row+h64 input_format=int8_group");
  device = {.kind = DeviceKind::cuda, .architecture = 90};
  request.tokens = {4};
  EXPECT_EQ(of_file(llama())[0], "4 linear m=4 n=64 k=64 weight=int8_row+h64");
  request.batch = 6;
  EXPECT_EQ(of_file(llama())[0], "4 linear m=24 n=64 k=64 weight=int8_row+h64 input_format=int8_row");
  EXPECT_THAT(of_file(llama(R"("hidden_act": "gelu_pytorch_tanh")")),
              testing::Contains("2 linear m=24 n=96 k=64 weight=int8_row+h64 input_format=int8_row "
                                "epilogue=gelu_tanh gated=1"));
}

TEST_F(Models, DecodingAttendsToTheContext) {
  request.tokens = {1, 4};
  request.context = 100;
  EXPECT_THAT(of_file(llama()),
              testing::IsSupersetOf(
                  {"2 attention heads=4 kv_heads=2 queries=1 keys=100 dim=16",
                   "2 attention heads=4 kv_heads=2 queries=4 keys=100 dim=16 causal=1 align=bottom_right"}));
}

TEST_F(Models, ReadsOtherFamilies) {
  EXPECT_THAT(of_file(R"({"n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": null})"),
              ElementsAre("2 linear m=8 n=192 k=64 bias=bf16", "2 linear m=8 n=64 k=64 bias=bf16",
                          "2 linear m=8 n=256 k=64 bias=bf16", "2 linear m=8 n=64 k=256 bias=bf16",
                          "2 attention heads=4 queries=8 keys=8 dim=16 causal=1"));
  EXPECT_THAT(
      of_file(llama(R"("sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"])")),
      testing::Contains("1 attention heads=4 kv_heads=2 queries=8 keys=8 dim=16 causal=1 left=3"));
}

TEST_F(Models, AConfigAsPeopleSaveItReadsLikeACleanOne) {
  const std::vector<std::string> clean = of_file(llama());
  EXPECT_EQ(layers(folder.path()), clean);
  EXPECT_EQ(of_file("\xEF\xBB\xBF" + llama()), clean);
  EXPECT_EQ(of_file(text("{{\r\n{},\r\n{}\r\n}}\r\n", kSizes, kRest)), clean);
  EXPECT_EQ(of_file(llama(
                R"("head_dim": null, "text_config": null, "sliding_window": null, "architectures": null)")),
            clean);
  EXPECT_EQ(of_file(llama(R"("unknown": {"hidden_size": [1, {}]}, "hidden_size": 64.0)")), clean);
  EXPECT_EQ(of_file(text(R"({{"hidden_size": 7, "vision_config": {{}}, "text_config": {}}})", llama())),
            clean);
}

TEST_F(Models, ABadConfigNamesTheFileAndTheKey) {
  EXPECT_THAT(error_with(llama(R"("hidden_size": "64")")), HasSubstr("config.json: hidden_size is "));
  EXPECT_THAT(error_with(llama(R"("hidden_size": 1e18)")),
              HasSubstr("hidden_size is 1e+18; expected a whole number"));
  EXPECT_THAT(error_with(llama(R"("intermediate_size": [1])")), HasSubstr("intermediate_size is an array"));
  EXPECT_THAT(error_with(llama(R"("num_attention_heads": 0)")), HasSubstr("num_attention_heads is 0"));
  EXPECT_THAT(error_with(llama(R"("num_attention_heads": 6)")), HasSubstr("does not divide the width"));
  EXPECT_THAT(error_with(llama(R"("num_key_value_heads": 3)")), HasSubstr("num_key_value_heads is 3"));
  EXPECT_THAT(error_with(llama(R"("num_local_experts": 8)")), HasSubstr("mixture of experts"));
  EXPECT_THAT(error_with(R"({"text_config": {"model_type": "llama"}})"),
              HasSubstr("text_config.hidden_size is missing"));
  EXPECT_THAT(error_with(R"({"_class_name": "AutoencoderKL"})"), HasSubstr("_class_name is "));
  request.tp = 3;
  EXPECT_THAT(error_with(llama()), HasSubstr("num_attention_heads is 4, which 3 ranks cannot share"));
}

TEST_F(Models, ABrokenFileNamesTheCause) {
  EXPECT_THAT(error_with(llama().substr(0, 40)),
              HasSubstr("config.json: not JSON in UTF-8: parse error at line 1"));
  EXPECT_THAT(error_with(""), HasSubstr("not JSON"));
  EXPECT_THAT(error_with(std::string(200000, '[') + std::string(200000, ']')),
              HasSubstr("expected an object"));
  EXPECT_THAT(error_with(std::string(9 << 20, ' ') + llama()), HasSubstr("larger than 8 MB"));
  EXPECT_THAT(test::error_of([&] { layers(folder.path() / "absent.json"); }),
              HasSubstr("absent.json: No such file"));
  EXPECT_THAT(test::error_of([&] { layers("llama5"); }), HasSubstr("llama3-8b"));
}

TEST_F(Models, MutatedConfigsAreReadOrRefused) {
  constexpr std::string_view kBytes = "0189-.e\"[]{}:, nt\xFF";
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
  const std::string clean =
      llama(R"("head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention"])");
  int read = 0;
  for (int round = 0; round < 400; ++round) {
    std::string bytes = clean;
    size_t at = random() % bytes.size();
    if (round % 2 == 0) at = std::min(bytes.find_first_of("123456789", at), bytes.size());  // a size
    bytes.replace(at, random() % 2, 1 + random() % 9 / 4 * 3, kBytes[random() % kBytes.size()]);
    try {
      of_file(bytes);
      ++read;
    } catch (const Error& error) {
      ASSERT_EQ(error.status(), NB_INVALID_VALUE) << bytes;
    }
  }
  EXPECT_GT(read, 50);
}

}  // namespace
}  // namespace nb::measure
