// Bounded device memory behind a caching allocator that follows torch's rules, and registered host memory.
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "gpu.h"

using namespace sim;

namespace {

constexpr size_t kAddressesEach = size_t(1) << 40;
constexpr int kInvalidValue = 1, kOutOfMemory = 2, kAlreadyRegistered = 712, kNotRegistered = 713;

Address map_all(int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  Address start = reinterpret_cast<Address>(mmap(nullptr, (kDevices + 1) * kAddressesEach, protection, flags, -1, 0));
  return start + -start % (2 * kMiB);
}

const Address front = map_all(PROT_NONE), back = map_all(PROT_READ | PROT_WRITE);

size_t round_up(size_t nbytes, size_t multiple) { return (nbytes + multiple - 1) / multiple * multiple; }

struct Segment {
  Address start;
  size_t nbytes;
  size_t page_bytes;  // It is reserved and released by the page. Unless it is expandable, it is one page.
  int stream;
  bool small, expandable;
  std::set<size_t> pages;
};

struct Block {
  Segment* segment;
  size_t nbytes;
  std::set<int> other_streams;
  std::vector<Event> pending;
};

struct Device {
  size_t allowed = kCapacity, next = 0;
  size_t active = 0, active_peak = 0, freed = 0, reserved = 0, reserved_peak = 0, retries = 0;
  std::map<Address, Block> used, idle, deferred;
};

// Never destroyed: tensors die after static destructors have run.
Device* const devices = new Device[kDevices];
auto& pinned = *new std::map<Address, Address>();
bool expandable = false;
size_t most_pinned = SIZE_MAX;
thread_local int last_error = 0;

void make_idle(Device& device, Address start, Block block) {
  device.active -= block.nbytes;
  device.freed += block.nbytes;
  auto at = device.idle.emplace(start, Block{block.segment, block.nbytes}).first;
  if (at != device.idle.begin()) --at;
  for (int i = 0; i < 2 && std::next(at) != device.idle.end(); i++) {
    auto next = std::next(at);
    if (at->second.segment == next->second.segment && at->first + at->second.nbytes == next->first) {
      at->second.nbytes += next->second.nbytes;
      device.idle.erase(next);
    } else {
      at = next;
    }
  }
}

void take_in_deferred(Device& device) {
  for (auto at = device.deferred.begin(); at != device.deferred.end();) {
    auto& events = at->second.pending;
    if (!std::all_of(events.begin(), events.end(), [](Event& event) { return sim_query(&event); })) {
      ++at;
      continue;
    }
    make_idle(device, at->first, at->second);
    at = device.deferred.erase(at);
  }
}

std::vector<size_t> missing_pages(const Segment& segment, Address start, size_t nbytes) {
  std::vector<size_t> missing;
  size_t offset = start - segment.start;
  for (size_t page = offset / segment.page_bytes; page * segment.page_bytes < offset + nbytes; page++)
    if (!segment.pages.count(page)) missing.push_back(page);
  return missing;
}

void release_cache(int index) {
  Device& device = devices[index];
  if (!device.reserved) return;
  sim_synchronize_device(index);
  take_in_deferred(device);
  for (auto at = device.idle.begin(); at != device.idle.end();) {
    Segment& segment = *at->second.segment;
    size_t offset = at->first - segment.start, size = segment.page_bytes;
    for (size_t page = round_up(offset, size) / size; (page + 1) * size <= offset + at->second.nbytes; page++) {
      if (!segment.pages.erase(page)) continue;
      device.reserved -= size;
      madvise(sim_behind(segment.start + page * size), size, MADV_DONTNEED);
    }
    at = segment.pages.empty() ? device.idle.erase(at) : std::next(at);
  }
}

// The smallest idle block that is reserved already, else the first that can grow, else a new segment.
Address find(int stream, size_t nbytes, Block& found) {
  int index = stream / kStreamsEach;
  Device& device = devices[index];
  bool small = nbytes <= kMiB;
  auto best = device.idle.end(), growable = best;
  for (auto at = device.idle.begin(); at != device.idle.end(); ++at) {
    const Block& block = at->second;
    if (block.segment->stream != stream || block.segment->small != small || block.nbytes < nbytes) continue;
    if (!missing_pages(*block.segment, at->first, nbytes).empty())
      growable = growable == device.idle.end() && expandable ? at : growable;
    else if (best == device.idle.end() || block.nbytes < best->second.nbytes)
      best = at;
  }
  best = best == device.idle.end() ? growable : best;
  if (best == device.idle.end()) {
    size_t page = small ? 2 * kMiB : expandable || nbytes < 10 * kMiB ? 20 * kMiB : round_up(nbytes, 2 * kMiB);
    size_t size = expandable ? round_up(kCapacity, page) : page;
    if (nbytes > size) return 0;
    Address start = front + index * kAddressesEach + std::exchange(device.next, device.next + size);
    best = device.idle.emplace(start, Block{new Segment{start, size, page, stream, small, expandable}, size}).first;
  }

  auto [start, block] = *best;
  auto missing = missing_pages(*block.segment, start, nbytes);
  size_t reserved = device.reserved + missing.size() * block.segment->page_bytes;
  if (!missing.empty() && reserved > device.allowed) return 0;
  block.segment->pages.insert(missing.begin(), missing.end());
  device.reserved = reserved;
  device.idle.erase(best);
  size_t rest = block.nbytes - nbytes;
  if (rest && (small || block.segment->expandable || rest > kMiB)) {
    device.idle.emplace(start + nbytes, Block{block.segment, rest});
    block.nbytes = nbytes;
  }
  found = block;
  return start;
}

int fail(int error) { return last_error = error; }

}  // namespace

Address sim::pinned_until(Address address) {
  auto at = pinned.upper_bound(address);
  return at != pinned.begin() && address < std::prev(at)->second ? std::prev(at)->second : 0;
}

Address sim::pinned_start_within(Address start, Address stop) {
  auto at = pinned.lower_bound(start);
  return at != pinned.end() && at->first < stop ? at->first : 0;
}

int sim_device_of(Address address) {
  return address >= front && address < front + kDevices * kAddressesEach ? (address - front) / kAddressesEach : -1;
}

char* sim_behind(Address address) {
  return reinterpret_cast<char*>(sim_device_of(address) < 0 ? address : address - front + back);
}

Address sim_allocate(int stream, size_t nbytes) {
  Lock lock(mutex);
  Device& device = devices[stream / kStreamsEach];
  nbytes = round_up(nbytes, 512);
  take_in_deferred(device);
  Block block;
  Address start = find(stream, nbytes, block);
  if (!start) {
    device.retries++;
    release_cache(stream / kStreamsEach);
    if (!(start = find(stream, nbytes, block))) return 0;
  }
  device.used.emplace(start, block);
  device.active += block.nbytes;
  device.active_peak = std::max(device.active_peak, device.active);
  device.reserved_peak = std::max(device.reserved_peak, device.reserved);
  poison(stream, start, nbytes);
  return start;
}

void sim_free(Address address) {
  Lock lock(mutex);
  Device& device = devices[sim_device_of(address)];
  Block block = device.used.extract(address).mapped();
  for (int stream : block.other_streams) sim_record(&block.pending.emplace_back(), stream);
  if (block.pending.empty())
    make_idle(device, address, block);
  else
    device.deferred.emplace(address, block);
}

void sim_record_stream(Address address, int stream) {
  Lock lock(mutex);
  Block& block = devices[sim_device_of(address)].used.at(address);
  if (stream != block.segment->stream) block.other_streams.insert(stream);
}

void sim_empty_cache() {
  Lock lock(mutex);
  for (int index = 0; index < kDevices; index++) release_cache(index);
}

void sim_set_expandable(bool value) { expandable = value; }
void sim_set_allowed(int device, size_t nbytes) { devices[device].allowed = std::min(nbytes, kCapacity); }

void sim_statistics(int index, size_t* values) {
  Lock lock(mutex);
  Device& device = devices[index];
  size_t split = 0;
  for (const auto& [start, block] : device.idle)
    if (!block.segment->expandable && block.nbytes < block.segment->nbytes) split += block.nbytes;
  for (size_t value : {device.active, device.active_peak, device.freed, device.reserved, device.reserved_peak, split,
                       device.retries, device.allowed, kCapacity})
    *values++ = value;
}

void sim_reset_peaks(int index) {
  Lock lock(mutex);
  devices[index].active_peak = devices[index].active;
  devices[index].reserved_peak = devices[index].reserved;
}

int sim_register(Address address, size_t nbytes) {
  Lock lock(mutex);
  if (!nbytes) return fail(kInvalidValue);
  if (pinned_until(address) || pinned_start_within(address, address + nbytes)) return fail(kAlreadyRegistered);
  if (sim_pinned_bytes() + nbytes > most_pinned) return fail(kOutOfMemory);
  pinned[address] = address + nbytes;
  return 0;
}

int sim_unregister(Address address) {
  Lock lock(mutex);
  if (!pinned.count(address)) return fail(kNotRegistered);
  if (has_copy_in_flight(address, pinned[address])) {
    fault("host memory is unregistered while a copy still uses it");
    for (int index = 0; index < kDevices; index++) sim_synchronize_device(index);
  }
  pinned.erase(address);
  return 0;
}

void sim_set_most_pinned(size_t nbytes) { most_pinned = nbytes; }

size_t sim_pinned_bytes() {
  Lock lock(mutex);
  size_t total = 0;
  for (auto [start, stop] : pinned) total += stop - start;
  return total;
}

// As in CUDA, a failed call leaves its error for the calling thread's next kernel launch.
int sim_take_error() { return std::exchange(last_error, 0); }
