// What the kernels need of the backend.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/Stream.h>

#include "gpu.h"

namespace sim {

c10::Allocator* allocator();
int stream_on(int device);
int number_of(const c10::Stream& stream);
c10::DataPtr allocate_on(int device, size_t nbytes);
void release(void* address);
void copy_within(Address target, Address source, size_t nbytes);
void resize(c10::StorageImpl* storage, size_t nbytes);
void record_stream(const c10::DataPtr& data, const c10::Stream& stream);

}  // namespace sim
