// Streams whose copies land late, and a detector of accesses that no event orders.
//
// A kernel runs when it is launched, after exactly the copies that it is ordered behind. A copy poisons its
// target, and lands only when something waits for it or the seed says so.
#include <algorithm>
#include <cstring>
#include <deque>
#include <random>

#include "gpu.h"

namespace sim {

std::recursive_mutex mutex;

namespace {

constexpr int kStreams = kDevices * kStreamsEach;
constexpr double kCopyBytesPerSecond = 12e9, kKernelBytesPerSecond = 20e9, kLaunchSeconds = 5e-6;
constexpr size_t kMostRemembered = 20000;

struct Copy {
  Address target, source;
  size_t nbytes;
  Event at;
};

struct Past {
  Access access;
  uint64_t op;
  const char* name;
};

struct Stream {
  Event now;
  std::deque<Copy> copies;
  std::deque<Past> past;
};

Stream streams[kStreams];
Event host;
std::mt19937 dice;
double eagerness = 0.2;
std::string faults;
uint64_t device_synchronizations = 0;

bool chance() { return std::uniform_real_distribution<>()(dice) < eagerness; }

void join(Event& event, const Event& other) {
  for (int s = 0; s < kStreams; s++) event.clock[s] = std::max(event.clock[s], other.clock[s]);
  event.seconds = std::max(event.seconds, other.seconds);
}

bool is_known_to_host(const Event& event) {
  for (int s = 0; s < kStreams; s++)
    if (event.clock[s] > host.clock[s]) return false;
  return true;
}

// Land every copy that comes before `event`.
void land(const Event& event) {
  for (int s = 0; s < kStreams; s++) {
    auto& copies = streams[s].copies;
    while (!copies.empty() && copies.front().at.clock[s] <= event.clock[s]) {
      Copy copy = copies.front();
      copies.pop_front();
      copy.at.clock[s]--;
      land(copy.at);
      std::memmove(sim_behind(copy.target), sim_behind(copy.source), copy.nbytes);
    }
  }
}

void land_by_chance() {
  for (auto& stream : streams)
    if (!stream.copies.empty() && chance()) land(Event(stream.copies.front().at));
}

void check(const Event& at, const Access& access, const char* name) {
  for (int s = 0; s < kStreams; s++) {
    const auto& past = streams[s].past;
    for (auto other = past.rbegin(); other != past.rend() && other->op > at.clock[s]; ++other) {
      bool overlaps = access.start < other->access.stop && other->access.start < access.stop;
      if (overlaps && (access.writes || other->access.writes))
        return fault(std::string(name) + (access.writes ? " writes" : " reads") + " memory that " + other->name +
                     " on stream " + std::to_string(s) + " may still " + (other->access.writes ? "write" : "read"));
    }
  }
}

void issue(int s, const std::vector<Access>& accesses, const char* name, double seconds) {
  Stream& stream = streams[s];
  join(stream.now, host);
  for (const auto& access : accesses) check(stream.now, access, name);
  stream.now.clock[s]++;
  stream.now.seconds += kLaunchSeconds + seconds;
  for (const auto& access : accesses) stream.past.push_back({access, stream.now.clock[s], name});
  while (!stream.past.empty() && (stream.past.front().op <= host.clock[s] || stream.past.size() > kMostRemembered))
    stream.past.pop_front();
}

}  // namespace

void fault(const std::string& what) {
  Lock lock(mutex);
  if (faults.size() < 2000) faults += what + "\n";
}

bool has_copy_in_flight(Address start, Address stop) {
  for (const auto& stream : streams)
    for (const auto& copy : stream.copies)
      for (Address side : {copy.target, copy.source})
        if (start < side + copy.nbytes && side < stop) return true;
  return false;
}

void poison(int stream, Address start, size_t nbytes) {
  land(streams[stream].now);
  std::memset(sim_behind(start), kPoison, nbytes);
}

void run_kernel(int stream, const std::vector<Access>& accesses, const char* name) {
  Lock lock(mutex);
  size_t nbytes = 0;
  for (const auto& access : accesses) nbytes += access.stop - access.start;
  issue(stream, accesses, name, nbytes / kKernelBytesPerSecond);
  land(streams[stream].now);
  land_by_chance();
}

void touch_from_host(const Access& access, const char* name) {
  Lock lock(mutex);
  check(host, access, name);
}

}  // namespace sim

using namespace sim;

// With an eagerness of 0 the GPU gets nowhere unless the host waits for it.
void sim_seed(unsigned seed, double value) {
  Lock lock(mutex);
  dice.seed(seed);
  eagerness = value;
}

const char* sim_take_faults() {
  static std::string taken;
  Lock lock(mutex);
  taken = std::move(faults);
  faults.clear();
  return taken.c_str();
}

int sim_new_stream(int device) {
  static int count[kDevices];
  Lock lock(mutex);
  return device * kStreamsEach + 1 + count[device]++ % (kStreamsEach - 1);
}

Event* sim_new_event() { return new Event(); }
void sim_delete_event(Event* event) { delete event; }
double sim_seconds(Event* event) {
  Lock lock(mutex);
  return is_known_to_host(*event) ? event->seconds : -1;
}

void sim_record(Event* event, int stream) {
  Lock lock(mutex);
  issue(stream, {}, "an event", 0);
  *event = streams[stream].now;
}

void sim_wait(int stream, Event* event) {
  Lock lock(mutex);
  join(streams[stream].now, *event);
}

void sim_synchronize(Event* event) {
  Lock lock(mutex);
  land(*event);
  join(host, *event);
}

bool sim_query(Event* event) {
  Lock lock(mutex);
  if (!is_known_to_host(*event) && chance()) sim_synchronize(event);
  return is_known_to_host(*event);
}

bool sim_query_stream(int stream) { return sim_query(&streams[stream].now); }
void sim_synchronize_stream(int stream) { sim_synchronize(&streams[stream].now); }

void sim_synchronize_device(int device) {
  Lock lock(mutex);
  device_synchronizations++;
  for (int s = 0; s < kStreamsEach; s++) sim_synchronize_stream(device * kStreamsEach + s);
}

uint64_t sim_device_synchronizations() { return device_synchronizations; }

// As in CUDA, pageable memory makes the copy synchronous, and one copy cannot cross the end of a registration.
bool sim_copy(Address target, Address source, size_t nbytes, int s) {
  Lock lock(mutex);
  Address on_host = sim_device_of(target) < 0 ? target : source, end = pinned_until(on_host);
  if (end ? on_host + nbytes > end : pinned_start_within(on_host, on_host + nbytes)) return false;
  issue(s, {{target, target + nbytes, true}, {source, source + nbytes, false}}, "a copy", nbytes / kCopyBytesPerSecond);
  if (!has_copy_in_flight(target, target + nbytes)) std::memset(sim_behind(target), kPoison, nbytes);
  streams[s].copies.push_back({target, source, nbytes, streams[s].now});
  end ? land_by_chance() : sim_synchronize_stream(s);
  return true;
}
