/* The wires written out plainly, a value at a time, and helpers to compare the kernels with that.
 */
#ifndef RUMOR_TESTS_UNIT_OPTIM_WIRE_REFERENCE_H
#define RUMOR_TESTS_UNIT_OPTIM_WIRE_REFERENCE_H

#include "tests/unit/optim/rig.h"
#include "worker/codec/codec.h"

/* With each set of kernels, and with *wire set to each in turn. Returns how many failed. */
int run_on_every_wire(const struct CMUnitTest *tests, size_t count, const rumor_wire **wire);

const rumor_wire *wire_named(const char *name);
size_t wire_bytes(const rumor_wire *wire, size_t count);

/* The rig owns what these return. The coding's residual is not used. */
uint8_t *wire_encode(rig *r, const rumor_coding *coding, const float *values);
float *wire_decode(rig *r, const rumor_wire *wire, const uint8_t *box, size_t count);

/* Values of either sign. Each block has a size of its own, from 2^-spread to 2^spread. */
float *wire_values(rig *r, uint64_t *seed, size_t count, int spread);
/* A box on the device that is full of stale bytes, and no more aligned than it must be. */
void *wire_box(rig *r, const rumor_wire *wire, size_t count);
/* A copy on the device. */
float *wire_floats(rig *r, const float *values, size_t count);
void wire_write(rig *r, void *to, const void *from, size_t bytes);
void *wire_read(rig *r, const void *from, size_t bytes);

/* Device memory against the host's. All NaNs count as equal, since their bits differ by backend. */
void assert_floats(rig *r, const float *got, const float *want, size_t count);
void assert_box(rig *r, const rumor_wire *wire, const void *got, const uint8_t *want, size_t count);

#endif
