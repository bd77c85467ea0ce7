#include "proto/base64.h"

#include <stdlib.h>
#include <string.h>

static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

char *rumor_base64_encode(const uint8_t *bytes, size_t size)
{
    char *text = calloc((size + 2) / 3 * 4 + 1, 1);
    for (size_t i = 0; text && i < size; i += 3) {
        uint32_t group = 0;
        for (size_t j = 0; j < 3; j++) {
            group = group << 8U | (i + j < size ? bytes[i + j] : 0U);
        }
        for (size_t j = 0; j < 4; j++) {
            text[i / 3 * 4 + j] =
                (char)(i + j <= size ? alphabet[group >> (18 - 6 * j) & 63U] : '=');
        }
    }
    return text;
}

bool rumor_base64_decode(const char *text, uint8_t *bytes, size_t *size)
{
    uint32_t bits = 0;
    unsigned held = 0;
    *size = 0;
    for (; *text && *text != '='; text++) {
        int standard = *text == '-' ? '+' : *text;
        const char *digit = strchr(alphabet, *text == '_' ? '/' : standard);
        if (!digit) {
            return false;
        }
        bits = (bits & 0xFFU) << 6U | (uint32_t)(digit - alphabet);
        held += 6;
        if (held >= 8) {
            held -= 8;
            bytes[(*size)++] = (uint8_t)(bits >> held);
        }
    }
    return held < 6 && text[strspn(text, "=")] == '\0';
}
