# Headers and the shader compiler. CMake installs this when the system lacks one of them.
channels: [conda-forge, nodefaults]
dependencies:
  - cli11 =2.7
  - dlpack =1.3
  - fmt =12.2
  - indicators =2.3
  - libhwy =1.4
  - libvulkan-headers =1.4.341
  - nlohmann_json =3.12
  - shaderc =2026.3
  - vulkan-memory-allocator =3.3
