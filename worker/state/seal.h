/* The checksums that end a checkpoint file: XXH3 of its header, and of all that comes before them.
 */
#ifndef RUMOR_WORKER_STATE_SEAL_H
#define RUMOR_WORKER_STATE_SEAL_H

#include <xxhash.h>

#include "common/formats/safetensors.h"

#define RUMOR_SEAL_TENSOR "state/checksums"

typedef struct {
    XXH64_canonical_t header;
    XXH64_canonical_t all;
} rumor_seal;

rumor_seal rumor_seal_make(const rumor_safetensors *header, XXH64_hash_t all);
/* Fill in the last bytes of a whole image. */
void rumor_seal_image(rumor_safetensors *image);

/* A mismatch is RUMOR_INVALID. The first reads only the checksums, and the second the whole file,
 * raising `pulse` (may be NULL) as it goes. */
rumor_status rumor_seal_check_header(const char *path, const rumor_safetensors *header,
                                     rumor_error *err);
rumor_status rumor_seal_check_file(const char *path, size_t size, _Atomic unsigned *pulse,
                                   rumor_error *err);

#endif
