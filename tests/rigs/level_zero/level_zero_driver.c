// A Level Zero driver that lists devices and runs nothing, for the real loader to load.
// Each tile is a device, as in the FLAT hierarchy. Tests of the others use Intel's own driver.
#include <level_zero/ze_ddi.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "gpus.h"

typedef struct {
  void* loader_area[8];  // newer loaders read the start of a handle
  const Card* card;
  int tile;
} Handle;

static Card cards[MAX_CARDS];
static Handle driver, tiles[MAX_CARDS][MAX_TILES];
static Handle* devices[MAX_CARDS * MAX_TILES];
static uint32_t device_count;

static int variable_is(const char* name, const char* value) {
  return getenv(name) && !strcmp(getenv(name), value);
}

static int mask_has(unsigned index) {
  const char* mask = getenv("ZE_AFFINITY_MASK");
  if (!mask || !*mask) return 1;
  char entries[256], wanted[32];
  snprintf(entries, sizeof entries, ",%s,", mask);
  snprintf(wanted, sizeof wanted, ",%u,", index);
  return strstr(entries, wanted) != NULL;
}

static void add_card(unsigned number, unsigned* index) {
  for (int tile = 0; tile < cards[number].tiles; tile++) {
    tiles[number][tile] = (Handle){.card = &cards[number], .tile = tile};
    if (mask_has((*index)++)) devices[device_count++] = &tiles[number][tile];
  }
}

static ze_result_t init(ze_init_flags_t flags) {
  if (variable_is("TEST_GPUS_FAULT", "crash")) raise(SIGSEGV);
  if (variable_is("TEST_GPUS_FAULT", "hang")) pause();
  device_count = 0;
  for (unsigned number = 0, index = 0, count = read_cards(cards); number < count; number++)
    add_card(number, &index);
  return device_count ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNINITIALIZED;
}

static ze_result_t list(Handle** items, uint32_t available, uint32_t* count, void* output) {
  if (!output || !*count || *count > available) *count = available;
  if (output) memcpy(output, items, *count * sizeof *items);
  return ZE_RESULT_SUCCESS;
}

static ze_result_t get_drivers(uint32_t* count, ze_driver_handle_t* output) {
  return list((Handle*[]){&driver}, 1, count, output);
}

static ze_result_t get_api_version(ze_driver_handle_t handle, ze_api_version_t* version) {
  *version = ZE_MAKE_VERSION(1, 6);
  return ZE_RESULT_SUCCESS;
}

static ze_result_t get_driver_properties(ze_driver_handle_t handle,
                                         ze_driver_properties_t* properties) {
  properties->driverVersion = 1 << 24 | 6 << 16 | 33578;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t get_extensions(ze_driver_handle_t handle, uint32_t* count,
                                  ze_driver_extension_properties_t* output) {
  *count = 0;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t get_extension_function(ze_driver_handle_t handle, const char* name,
                                          void** function) {
  *function = NULL;
  return ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

static ze_result_t get_devices(ze_driver_handle_t handle, uint32_t* count,
                               ze_device_handle_t* output) {
  return list(devices, device_count, count, output);
}

static ze_result_t get_sub_devices(ze_device_handle_t handle, uint32_t* count,
                                   ze_device_handle_t* output) {
  *count = 0;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t get_properties(ze_device_handle_t handle, ze_device_properties_t* properties) {
  const Handle* device = (Handle*)handle;
  const Card* card = device->card;
  *properties = (ze_device_properties_t){
      .stype = properties->stype,
      .pNext = properties->pNext,
      .type = ZE_DEVICE_TYPE_GPU,
      .vendorId = 0x8086,
      .deviceId = card->id,
      .flags = card->integrated ? ZE_DEVICE_PROPERTY_FLAG_INTEGRATED : 0,
      .uuid.id = {card->bus, device->tile + 1},
  };
  strcpy(properties->name, card->name);
  return ZE_RESULT_SUCCESS;
}

static ze_result_t get_module_properties(ze_device_handle_t handle,
                                         ze_device_module_properties_t* properties) {
  properties->flags = ((Handle*)handle)->card->fp64 ? ZE_DEVICE_MODULE_FLAG_FP64 : 0;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t get_memories(ze_device_handle_t handle, uint32_t* count,
                                ze_device_memory_properties_t* output) {
  const Handle* device = (Handle*)handle;
  *count = 1;
  if (output) output->totalSize = (uint64_t)device->card->gib << 30;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t get_pci(ze_device_handle_t handle, ze_pci_ext_properties_t* properties) {
  const Card* card = ((Handle*)handle)->card;
  properties->address = (ze_pci_address_ext_t){.bus = card->bus, .device = 2 * card->integrated};
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetGlobalProcAddrTable(ze_api_version_t version, ze_global_dditable_t* table) {
  table->pfnInit = init;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDriverProcAddrTable(ze_api_version_t version, ze_driver_dditable_t* table) {
  table->pfnGet = get_drivers;
  table->pfnGetApiVersion = get_api_version;
  table->pfnGetProperties = get_driver_properties;
  table->pfnGetExtensionProperties = get_extensions;
  table->pfnGetExtensionFunctionAddress = get_extension_function;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDeviceProcAddrTable(ze_api_version_t version, ze_device_dditable_t* table) {
  table->pfnGet = get_devices;
  table->pfnGetSubDevices = get_sub_devices;
  table->pfnGetProperties = get_properties;
  table->pfnGetModuleProperties = get_module_properties;
  table->pfnGetMemoryProperties = get_memories;
  table->pfnPciGetPropertiesExt = get_pci;
  return ZE_RESULT_SUCCESS;
}
