#include "backends/vulkan/runtime/adapter.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <optional>
#include <set>
#include <string>

#include "backends/vulkan/runtime/traits.hpp"

namespace nb::vulkan {
namespace {

constexpr const char* kLoader =
#ifdef __ANDROID__
    "libvulkan.so";
#else
    "libvulkan.so.1";
#endif

constexpr const char* kRequirements =
    "Vulkan 1.2 with bufferDeviceAddress, storageBuffer8BitAccess, storageBuffer16BitAccess and subgroup "
    "arithmetic";

// The structs that hold the features of `Abilities`, linked as far as a device knows them.
struct FeatureChain {
  vk::PhysicalDeviceFeatures2 v10;
  vk::PhysicalDeviceVulkan11Features v11;
  vk::PhysicalDeviceVulkan12Features v12;
  vk::PhysicalDeviceVulkan13Features v13;
  vk::PhysicalDeviceCooperativeMatrixFeaturesKHR matrix;
  vk::PhysicalDeviceShaderBfloat16FeaturesKHR bf16;

  vk::PhysicalDeviceFeatures2* link(bool with_v13, bool with_matrix, bool with_bf16) {
    void* head = nullptr;
    const auto push = [&](auto& features) { features.pNext = std::exchange(head, &features); };
    push(v11);
    push(v12);
    if (with_v13) push(v13);
    if (with_matrix) push(matrix);
    if (with_bf16) push(bf16);
    push(v10);
    return &v10;
  }
};

// A struct of the chain, or one that enables nothing.
template <class Features>
Features find_in(const void* chain) {
  for (const auto* link = static_cast<const vk::BaseInStructure*>(chain); link; link = link->pNext) {
    if (link->sType == Features::structureType) return *reinterpret_cast<const Features*>(link);
  }
  return {};
}

template <class Properties>
Properties properties_of(const Adapter& adapter) {
  Properties properties;
  vk::PhysicalDeviceProperties2 head{.pNext = &properties};
  adapter.physical.getProperties2(&head, adapter.functions);
  return properties;
}

std::set<std::string> extensions_of(const Adapter& adapter) {
  std::set<std::string> names;
  for (const auto& extension :
       adapter.physical.enumerateDeviceExtensionProperties(nullptr, adapter.functions)) {
    names.insert(extension.extensionName);
  }
  return names;
}

// Vulkan 1.0's features are in the chain unless they are `given`.
Abilities abilities_in(const void* chain, const Adapter& adapter,
                       const vk::PhysicalDeviceFeatures* given = nullptr) {
  using Subgroup = vk::SubgroupFeatureFlagBits;
  const auto operations = properties_of<vk::PhysicalDeviceSubgroupProperties>(adapter).supportedOperations;
  const auto v10 = given ? *given : find_in<vk::PhysicalDeviceFeatures2>(chain).features;
  const auto v11 = find_in<vk::PhysicalDeviceVulkan11Features>(chain);
  const auto v12 = find_in<vk::PhysicalDeviceVulkan12Features>(chain);
  const auto v13 = find_in<vk::PhysicalDeviceVulkan13Features>(chain);
  const auto bf16 = find_in<vk::PhysicalDeviceShaderBfloat16FeaturesKHR>(chain);
  const bool matrices = find_in<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>(chain).cooperativeMatrix &&
                        v10.shaderInt16 && v12.vulkanMemoryModel && v12.shaderFloat16 && v12.shaderInt8 &&
                        v13.computeFullSubgroups && (operations & Subgroup::eShuffle) &&
                        (operations & Subgroup::eVote);
  return {.required = v11.storageBuffer16BitAccess && v12.storageBuffer8BitAccess &&
                      v12.bufferDeviceAddress && (operations & Subgroup::eArithmetic),
          .int64 = v10.shaderInt64 != 0,
          .integer_dot = v13.shaderIntegerDotProduct != 0,
          .matrices = matrices,
          .bf16_matrices = matrices && bf16.shaderBFloat16Type && bf16.shaderBFloat16CooperativeMatrix};
}

Abilities supported_abilities(const Adapter& adapter) {
  const uint32_t version = adapter.physical.getProperties(adapter.functions).apiVersion;
  if (version < vk::ApiVersion12) return {};
  const auto extensions = extensions_of(adapter);
  FeatureChain chain;
  vk::PhysicalDeviceFeatures2* head =
      chain.link(version >= vk::ApiVersion13, extensions.contains(vk::KHRCooperativeMatrixExtensionName),
                 extensions.contains(vk::KHRShaderBfloat16ExtensionName));
  adapter.physical.getFeatures2(head, adapter.functions);
  return abilities_in(head, adapter);
}

std::optional<uint32_t> compute_family(const Adapter& adapter) {
  const auto families = adapter.physical.getQueueFamilyProperties(adapter.functions);
  for (uint32_t family = 0; family < families.size(); ++family) {
    if (families[family].queueFlags & vk::QueueFlagBits::eCompute) return family;
  }
  return std::nullopt;
}

int rank(const Adapter& adapter) {
  switch (adapter.physical.getProperties(adapter.functions).deviceType) {
    case vk::PhysicalDeviceType::eDiscreteGpu:
      return 0;
    case vk::PhysicalDeviceType::eIntegratedGpu:
      return 1;
    case vk::PhysicalDeviceType::eCpu:
      return 3;
    default:
      return 2;
  }
}

// Core Vulkan does not tell, so other vendors' devices get a typical count for their kind.
int processors_of(const Adapter& adapter) {
  const auto extensions = extensions_of(adapter);
  if (extensions.contains(vk::NVShaderSmBuiltinsExtensionName)) {
    return properties_of<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>(adapter).shaderSMCount;
  }
  if (extensions.contains(vk::AMDShaderCoreProperties2ExtensionName)) {
    return properties_of<vk::PhysicalDeviceShaderCoreProperties2AMD>(adapter).activeComputeUnitCount;
  }
  constexpr std::array kByRank{32, 8, 8, 2};
  return kByRank.at(rank(adapter));
}

std::map<DType, MatrixShape> matrices_of(const Adapter& adapter) {
  using Type = vk::ComponentTypeKHR;
  std::map<DType, MatrixShape> shapes;
  if (!adapter.abilities.matrices) return shapes;
  if (!trusts_matrices({adapter.physical.getProperties(adapter.functions).vendorID,
                        properties_of<vk::PhysicalDeviceVulkan11Properties>(adapter),
                        properties_of<vk::PhysicalDeviceVulkan12Properties>(adapter),
                        properties_of<vk::PhysicalDeviceVulkan13Properties>(adapter)}))
    return shapes;
  const bool f16 = float_controls(adapter).keeps_half_subnormals;  // codes are widened in f16
  for (const auto& offer : adapter.physical.getCooperativeMatrixPropertiesKHR(adapter.functions)) {
    const auto take = [&](DType operand, Type type, Type sum) {
      if (offer.AType != type || offer.BType != type || offer.CType != sum || offer.ResultType != sum) return;
      const MatrixShape shape{static_cast<int>(offer.MSize), static_cast<int>(offer.NSize),
                              static_cast<int>(offer.KSize)};
      MatrixShape& best = shapes[operand];
      if (shape.m * shape.n * shape.k > best.m * best.n * best.k) best = shape;
    };
    if (offer.scope != vk::ScopeKHR::eSubgroup || offer.saturatingAccumulation) continue;
    if (f16) take(DType::f16, Type::eFloat16, Type::eFloat32);
    take(DType::i8, Type::eSint8, Type::eSint32);
    if (adapter.abilities.bf16_matrices) take(DType::bf16, Type::eBfloat16, Type::eFloat32);
  }
  return shapes;
}

}  // namespace

std::vector<Adapter> find_adapters() {
  // The loader and the instance stay for the life of the process.
  void* loader = dlopen(kLoader, RTLD_NOW | RTLD_LOCAL);
  if (loader == nullptr) fail(NB_UNSUPPORTED, "no Vulkan loader: {}", dlerror());
  Adapter adapter{
      .functions{reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(loader, "vkGetInstanceProcAddr"))}};
  std::vector<vk::PhysicalDevice> found;
  try {
    const vk::ApplicationInfo application{.pEngineName = "narrowbit", .apiVersion = vk::ApiVersion13};
    adapter.instance = vk::createInstance({.pApplicationInfo = &application}, nullptr, adapter.functions);
    adapter.functions.init(adapter.instance);
    found = adapter.instance.enumeratePhysicalDevices(adapter.functions);
  } catch (const vk::SystemError& error) {
    fail(NB_UNSUPPORTED, "no working Vulkan driver: {}", error.what());
  }

  std::vector<Adapter> adapters;
  for (const vk::PhysicalDevice physical : found) {
    adapter.physical = physical;
    adapter.abilities = supported_abilities(adapter);
    const auto family = compute_family(adapter);
    if (!adapter.abilities.required || !family) continue;
    adapter.queue_family = *family;
    adapters.push_back(adapter);
  }
  if (adapters.empty()) fail(NB_UNSUPPORTED, "none of {} Vulkan devices has {}", found.size(), kRequirements);
  std::ranges::stable_sort(adapters, {}, rank);
  return adapters;
}

Adapter adopt_adapter(const nb_vulkan_device_info& info) {
  Adapter adapter{.functions{info.instance, info.get_instance_proc_addr},
                  .instance{info.instance},
                  .physical{info.physical_device},
                  .queue_family = info.queue_family,
                  .adopted_device{info.device},
                  .adopted_queue{info.queue}};
  if (std::min(info.api_version, adapter.physical.getProperties(adapter.functions).apiVersion) >=
      vk::ApiVersion12) {
    const auto& created = reinterpret_cast<const vk::DeviceCreateInfo&>(*info.create_info);
    adapter.abilities = abilities_in(created.pNext, adapter, created.pEnabledFeatures);
  }
  if (!adapter.abilities.required) {
    fail(NB_UNSUPPORTED, "vulkan: an adopted device must be created with {}", kRequirements);
  }
  const auto families = adapter.physical.getQueueFamilyProperties(adapter.functions);
  if (info.queue_family >= families.size() ||
      !(families[info.queue_family].queueFlags & vk::QueueFlagBits::eCompute)) {
    fail(NB_INVALID_VALUE, "vulkan: queue_family is {}, expected a family with compute", info.queue_family);
  }
  return adapter;
}

FloatControls float_controls(const Adapter& adapter) {
  return float_controls(properties_of<vk::PhysicalDeviceVulkan12Properties>(adapter));
}

Device describe(const Adapter& adapter, int index) {
  const auto properties = adapter.physical.getProperties(adapter.functions);
  Device device{.kind = DeviceKind::vulkan,
                .index = index,
                .name = properties.deviceName,
                .processors = processors_of(adapter),
                .shared_memory = properties.limits.maxComputeSharedMemorySize};
  const auto memory = adapter.physical.getMemoryProperties(adapter.functions);
  for (const auto& heap : std::span(memory.memoryHeaps.data(), memory.memoryHeapCount)) {
    if (heap.flags & vk::MemoryHeapFlagBits::eDeviceLocal) {
      device.memory_bytes = std::max<int64_t>(device.memory_bytes, heap.size);
    }
  }
  const uint32_t max_threads = std::min(properties.limits.maxComputeWorkGroupInvocations,
                                        properties.limits.maxComputeWorkGroupSize[0]);
  store({.software = properties.deviceType == vk::PhysicalDeviceType::eCpu,
         .integer_dot = adapter.abilities.integer_dot,
         .subgroup_size =
             static_cast<int>(properties_of<vk::PhysicalDeviceSubgroupProperties>(adapter).subgroupSize),
         .max_threads = static_cast<int>(max_threads),
         .max_texels = properties.limits.maxTexelBufferElements,
         .matrices = matrices_of(adapter)},
        device);
  return device;
}

vk::Device create_device(const Adapter& adapter) {
  const Abilities& abilities = adapter.abilities;
  FeatureChain chain;
  chain.v11.storageBuffer16BitAccess = chain.v12.storageBuffer8BitAccess = chain.v12.bufferDeviceAddress =
      true;
  chain.v10.features.shaderInt64 = abilities.int64;
  chain.v13.shaderIntegerDotProduct = abilities.integer_dot;
  chain.v12.vulkanMemoryModel = chain.v12.shaderFloat16 = chain.v12.shaderInt8 = abilities.matrices;
  chain.v13.computeFullSubgroups = chain.matrix.cooperativeMatrix = abilities.matrices;
  chain.bf16.shaderBFloat16Type = chain.bf16.shaderBFloat16CooperativeMatrix = abilities.bf16_matrices;
  chain.v10.features.shaderInt16 = abilities.matrices;
  std::vector<const char*> extensions;
  if (abilities.matrices) extensions.push_back(vk::KHRCooperativeMatrixExtensionName);
  if (abilities.bf16_matrices) extensions.push_back(vk::KHRShaderBfloat16ExtensionName);

  const float priority = 1;
  const vk::DeviceQueueCreateInfo queue{
      .queueFamilyIndex = adapter.queue_family, .queueCount = 1, .pQueuePriorities = &priority};
  return adapter.physical.createDevice({.pNext = chain.link(abilities.integer_dot || abilities.matrices,
                                                            abilities.matrices, abilities.bf16_matrices),
                                        .queueCreateInfoCount = 1,
                                        .pQueueCreateInfos = &queue,
                                        .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                        .ppEnabledExtensionNames = extensions.data()},
                                       nullptr, adapter.functions);
}

}  // namespace nb::vulkan
