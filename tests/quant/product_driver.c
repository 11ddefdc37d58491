/* Runs products without Python, for a processor that is only emulated. See test_arm.py for what it reads and writes. */
#include "kernels.c"
#include <stdio.h>

static void *next(size_t bytes) {
    void *data = bytes ? malloc(bytes) : NULL;
    if (fread(data, 1, bytes, stdin) != bytes) exit(1);
    return data;
}

int main(void) {
    int (*const products[])(const Product *) = {product_neon, product_dotprod, product_i8mm};
    const char *sets = instruction_sets();
    const int count = 1 + !!strstr(sets, "dotprod") + !!strstr(sets, "i8mm");
    const int64_t *s = next(9 * sizeof *s);
    Product p = {.m = s[0], .n = s[1], .k = s[2], .bits = s[3], .group = s[4], .type = s[5], .threads = 1};
    p.x = next(4 * p.m * p.k), p.codes = next(s[6]), p.scale = next(s[7]), p.shift = next(s[8]);
    p.y = malloc(4 * p.n * (p.m + p.k));
    for (int i = 0; i < count; i++) {
        if (products[i](&p)) return 1;
        fwrite(p.y, 4, p.m * p.n, stdout);
    }
    if (p.type) dequantize(p.type, p.codes, p.n * p.k, p.y), fwrite(p.y, 4, p.n * p.k, stdout);
    return 0;
}
