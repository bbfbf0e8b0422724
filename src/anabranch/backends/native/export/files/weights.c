/* The weights in memory. They are a copy, so nothing that happens to the file later can reach them.
 * Every file that passes the checks has the same contents, so all instances share one copy.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "interface.h"

#define D model_description
enum { CHUNK = 1 << 20, ALIGNMENT = 64 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t prepared = PTHREAD_ONCE_INIT;
static uint32_t crc_tables[8][256];
static char *shared;
static i64 users;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void prepare(void) {
    pthread_atfork(lock, unlock, unlock);
    for (int byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int table = 0; table < 8; crc_tables[table++][byte] = crc)
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
    }
}

/* The CRC-32 of zlib, eight bytes at a time. The count is a multiple of eight. */
static uint32_t extend_crc(uint32_t crc, const char *bytes, i64 count) {
    crc = ~crc;
    for (i64 at = 0; at < count; at += 8) {
        uint64_t word;
        memcpy(&word, bytes + at, 8);
        word ^= crc, crc = 0;
#pragma GCC unroll 8
        for (int byte = 0; byte < 8; byte++) crc ^= crc_tables[7 - byte][word >> 8 * byte & 255];
    }
    return ~crc;
}

/* Read and check the file, either into room for all of it or through room for one chunk. */
static model_status read_checked(FILE *file, const char *path, char *room, int keeps) {
    struct stat status;
    if (fstat(fileno(file), &status)) return model_fail(MODEL_LOAD_ERROR, "cannot read %s: %s", path, strerror(errno));
    if (status.st_size != D.weight_bytes)
        return model_fail(MODEL_LOAD_ERROR, "%s has %lld bytes, not %lld", path, (long long)status.st_size,
                          (long long)D.weight_bytes);
    uint32_t crc = 0;
    for (i64 at = 0; at < D.weight_bytes; at += CHUNK) {
        size_t count = D.weight_bytes - at < CHUNK ? D.weight_bytes - at : CHUNK;
        char *chunk = keeps ? room + at : room;
        if (fread(chunk, 1, count, file) != count)
            return model_fail(MODEL_LOAD_ERROR, "cannot read %s: %s", path,
                              ferror(file) ? strerror(errno) : "it has become shorter");
        if (!at && memcmp(chunk, D.heading, strlen(D.heading)))
            return model_fail(MODEL_LOAD_ERROR, "%s does not hold the weights of this program", path);
        crc = extend_crc(crc, chunk, count);
    }
    if (crc != D.checksum) return model_fail(MODEL_LOAD_ERROR, "%s is damaged: its checksum does not match", path);
    return MODEL_OK;
}

model_status model_take_weights(const char *path, char **weights) {
    FILE *file = fopen(path, "rbe");
    if (!file) return model_fail(MODEL_LOAD_ERROR, "cannot read %s: %s", path, strerror(errno));
    pthread_once(&prepared, prepare);
    lock();
    users++;
    int is_first = !shared;
    unlock();
    char *room = aligned_alloc(ALIGNMENT, is_first ? D.weight_bytes : CHUNK);
    model_status status =
        room ? read_checked(file, path, room, is_first) : model_fail(MODEL_RUNTIME_ERROR, "can't allocate memory");
    fclose(file);
    lock();
    if (!status && !shared) shared = room, room = NULL;
    *weights = status ? NULL : shared;
    unlock();
    free(room);
    if (status) model_drop_weights();
    return status;
}

void model_drop_weights(void) {
    lock();
    char *unused = --users ? NULL : shared;
    if (unused) shared = NULL;
    unlock();
    free(unused);
}
