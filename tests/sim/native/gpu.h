// A simulated pair of GPUs. Device addresses cannot be read by the host: see `sim_behind`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

namespace sim {

constexpr int kDevices = 2;
constexpr int kStreamsEach = 33;  // The default stream, and a pool that is handed out in turn, as in torch.
constexpr size_t kMiB = 1 << 20;
constexpr size_t kCapacity = 4096 * kMiB;
constexpr unsigned char kPoison = 0xFF;  // NaN in every floating type.

using Address = uintptr_t;
using Lock = std::lock_guard<std::recursive_mutex>;
extern std::recursive_mutex mutex;

struct Access {
  Address start, stop;
  bool writes;
};

// For each stream, how many of its ops are known to come earlier.
struct Event {
  uint64_t clock[kDevices * kStreamsEach] = {};
  double seconds = 0;
};

void fault(const std::string& what);
void poison(int stream, Address start, size_t nbytes);
void run_kernel(int stream, const std::vector<Access>& accesses, const char* name);
void touch_from_host(const Access& access, const char* name);
bool has_copy_in_flight(Address start, Address stop);
// Where the registered range that holds `address` ends. 0 if there is none.
Address pinned_until(Address address);
Address pinned_start_within(Address start, Address stop);

}  // namespace sim

extern "C" {
// streams.cc
void sim_seed(unsigned seed, double eagerness);
const char* sim_take_faults();
int sim_new_stream(int device);
sim::Event* sim_new_event();
void sim_delete_event(sim::Event* event);
void sim_record(sim::Event* event, int stream);
void sim_wait(int stream, sim::Event* event);
bool sim_query(sim::Event* event);
void sim_synchronize(sim::Event* event);
bool sim_query_stream(int stream);
void sim_synchronize_stream(int stream);
void sim_synchronize_device(int device);
uint64_t sim_device_synchronizations();
double sim_seconds(sim::Event* event);
bool sim_copy(sim::Address target, sim::Address source, size_t nbytes, int stream);

// memory.cc
int sim_device_of(sim::Address address);
char* sim_behind(sim::Address address);
sim::Address sim_allocate(int stream, size_t nbytes);
void sim_free(sim::Address address);
void sim_record_stream(sim::Address address, int stream);
void sim_empty_cache();
void sim_set_expandable(bool expandable);
void sim_set_allowed(int device, size_t nbytes);
void sim_statistics(int device, size_t* values);
void sim_reset_peaks(int device);
int sim_register(sim::Address address, size_t nbytes);
int sim_unregister(sim::Address address);
void sim_set_most_pinned(size_t nbytes);
size_t sim_pinned_bytes();
int sim_take_error();
}
