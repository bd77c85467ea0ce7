/* Page sizes, and page tokens that stand for a number. */
#ifndef RUMOR_COORDINATOR_SERVICE_PAGING_H
#define RUMOR_COORDINATOR_SERVICE_PAGING_H

#include <stdint.h>

#include "common/arena.h"
#include "common/error.h"

/* 0, and anything above the largest, is the largest. */
uint32_t rumor_page_size(uint32_t asked);

/* The empty token leaves *number as it is. */
rumor_status rumor_page_token_read(const char *token, int64_t *number, rumor_error *err);
rumor_status rumor_page_token_write(rumor_arena *arena, uint32_t number, char **token,
                                    rumor_error *err);

#endif
