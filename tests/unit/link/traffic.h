/* Recognisable bytes on a device, and the usual ways of moving them in a test. */
#ifndef RUMOR_TESTS_UNIT_LINK_TRAFFIC_H
#define RUMOR_TESTS_UNIT_LINK_TRAFFIC_H

#include "tests/unit/link/cluster.h"

void *device_allocate(member *self, size_t bytes);
void device_release(member *self, void *memory);
/* In either direction, and done on return. */
void device_copy(member *self, void *to, const void *from, size_t bytes);

/* `memory` may be the host's or the device's. */
void pattern_write(member *self, void *memory, size_t bytes, uint64_t seed);
void pattern_check(member *self, const void *memory, size_t bytes, uint64_t seed);

rumor_transfer send_to(uint32_t peer, void *data, size_t bytes);
rumor_transfer receive_from(uint32_t peer, void *data, size_t bytes);
rumor_ticket post(member *self, const rumor_transfer *transfers, size_t count);
rumor_ticket post_one(member *self, rumor_transfer transfer);
rumor_ticket post_background(member *self, rumor_transfer transfer);
/* Until a posting that cannot end yet has moved so many bytes. */
void await_moved(member *self, rumor_ticket ticket, uint64_t bytes);
void await_ticket(member *self, rumor_ticket ticket, rumor_status expected);

/* Pass a pattern to the next of `ranks`, and check the one that comes from the rank before. */
void pass_around(member *self, unsigned ranks, size_t bytes);

#endif
