#include "worker/state/seal.h"

#include <stdatomic.h>
#include <string.h>

#include "common/files.h"

rumor_seal rumor_seal_make(const rumor_safetensors *header, XXH64_hash_t all)
{
    rumor_seal seal;
    XXH64_canonicalFromHash(&seal.header, XXH3_64bits(header->bytes, header->header_size));
    XXH64_canonicalFromHash(&seal.all, all);
    return seal;
}

void rumor_seal_image(rumor_safetensors *image)
{
    size_t sealed = image->size - sizeof(rumor_seal);
    rumor_seal seal = rumor_seal_make(image, XXH3_64bits(image->bytes, sealed));
    memcpy((char *)image->bytes + sealed, &seal, sizeof seal);
}

static rumor_status compare(const char *path, const XXH64_canonical_t *stored, XXH64_hash_t found,
                            rumor_error *err)
{
    return XXH64_hashFromCanonical(stored) == found
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_INVALID, "%s is damaged: its checksum does not match", path);
}

rumor_status rumor_seal_check_header(const char *path, const rumor_safetensors *header,
                                     rumor_error *err)
{
    rumor_seal seal;
    const rumor_stored_tensor *stored = rumor_safetensors_find(header, RUMOR_SEAL_TENSOR);
    if (!stored || stored->size != sizeof seal || stored->offset + sizeof seal != header->size) {
        return rumor_fail(err, RUMOR_INVALID, "%s is damaged: it does not end in checksums", path);
    }
    RUMOR_TRY(rumor_file_read_part(path, stored->offset, sizeof seal, &seal, err));
    return compare(path, &seal.header, XXH3_64bits(header->bytes, header->header_size), err);
}

typedef struct {
    XXH3_state_t *hash;
    atomic_uint *pulse;
} hashing;

static rumor_status hash_block(void *context, const void *bytes, size_t size, rumor_error *err)
{
    (void)err;
    hashing *scan = context;
    XXH3_64bits_update(scan->hash, bytes, size);
    if (scan->pulse) {
        atomic_fetch_add(scan->pulse, 1);
    }
    return RUMOR_OK;
}

rumor_status rumor_seal_check_file(const char *path, size_t size, atomic_uint *pulse,
                                   rumor_error *err)
{
    rumor_seal seal;
    size_t sealed = size - sizeof seal;
    RUMOR_TRY(rumor_file_read_part(path, sealed, sizeof seal, &seal, err));
    hashing scan = {XXH3_createState(), pulse};
    if (!scan.hash) {
        return rumor_fail_memory(err, "a checksum");
    }
    XXH3_64bits_reset(scan.hash);
    rumor_status status = rumor_file_scan(path, 0, sealed, hash_block, &scan, err);
    XXH64_hash_t all = XXH3_64bits_digest(scan.hash);
    XXH3_freeState(scan.hash);
    return status == RUMOR_OK ? compare(path, &seal.all, all, err) : status;
}
