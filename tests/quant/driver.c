/* Runs the kernels of a library for a Python on another kind of machine. It reads and writes as `Remote` does. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#define dlopen(path, flags) LoadLibraryA(path)
#define dlsym GetProcAddress
#else
#include <dlfcn.h>
#endif

static int64_t number(void) {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
    return value;
}

static char *bytes(int64_t *size) {
    char *data = calloc((*size = number()) + 1, 1);
    if (fread(data, 1, *size, stdin) != (size_t)*size) exit(1);
    return data;
}

int main(int count, char **arguments) {
#ifdef _WIN32
    _setmode(0, _O_BINARY);
    _setmode(1, _O_BINARY);
#endif
    void *library = dlopen(arguments[1], RTLD_NOW);
    puts(((const char *(*)(void))dlsym(library, "instruction_sets"))());
    for (;;) {
        int64_t size, job_size, sizes[16];
        char *memories[16];
        fflush(stdout);
        const char *name = bytes(&size);
        char *job = bytes(&job_size);
        count = number();
        for (int i = 0; i < count; i++) {
            char **pointer = (char **)(job + number());
            memories[i] = bytes(sizes + i);
            *pointer = memories[i] + number();
        }
        if (((int (*)(void *))dlsym(library, name))(job)) return 1;
        fwrite(job, 1, job_size, stdout);
        for (int i = 0; i < count; i++) fwrite(memories[i], 1, sizes[i], stdout), free(memories[i]);
    }
}
