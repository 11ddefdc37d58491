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
    Product p = {.m = s[0], .w = {.n = s[1], .k = s[2], .bits = s[3], .group = s[4], .type = s[5]}, .threads = 1};
    p.x = next(4 * p.m * p.w.k);
    p.w.codes = next(s[6]);
    p.w.scale = next(s[7]);
    p.w.shift = next(s[8]);
    p.y = malloc(4 * p.w.k * (p.m + p.w.n));
    for (int i = 0; i < count; i++) {
        if (products[i](&p)) return 1;
        fwrite(p.y, 4, p.m * p.w.n, stdout);
    }
    if (p.w.type) dequantize(&p.w, p.y, 1), fwrite(p.y, 4, p.w.n * p.w.k, stdout);
    return 0;
}
