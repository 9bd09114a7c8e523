/* Uses the header in the way that its first argument names. Valid as C99 and as C++. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "layerdiff.h"

#ifdef __cplusplus
extern "C"
#endif
void record_on_host(const char *name);

static float values[4096];
static const int32_t ids[4] = {11, 12, 13, 14};

static void record_layouts(void) {
    const uint16_t halves[3] = {0x3C00, 0xC100, 0x0001}, brains[3] = {0x3F80, 0xC020, 0x4040};
    const int64_t shape[3] = {3, 2, 4}, heads_first[3] = {4, 12, 1}, square[3] = {2, 3, 3}, one[1] = {8};
    const int32_t positions[2] = {0, 2};
    const int64_t two_rows[2] = {2, 8};
    layerdiff_rows("weights.w", LAYERDIFF_NO_LAYER, values, LAYERDIFF_F32, 5, 8);
    layerdiff_begin_call(ids, 3);
    layerdiff_record("q", 1, values, LAYERDIFF_F32, 3, shape, heads_first, NULL);
    layerdiff_record("probs", 1, values, LAYERDIFF_F32, 3, square, NULL, NULL);
    layerdiff_record("k", 1, values, LAYERDIFF_F32, 2, two_rows, NULL, positions);
    layerdiff_rows("halves", LAYERDIFF_NO_LAYER, halves, LAYERDIFF_F16, 3, 1);
    layerdiff_rows("\"brains\"\n", LAYERDIFF_NO_LAYER, brains, LAYERDIFF_BF16, 3, 1);
    layerdiff_rows("next_token", LAYERDIFF_NO_LAYER, ids, LAYERDIFF_I32, 3, 1);
    layerdiff_record("logits", LAYERDIFF_NO_LAYER, values, LAYERDIFF_F32, 1, one, NULL, NULL);
    layerdiff_rows("nothing", LAYERDIFF_NO_LAYER, NULL, LAYERDIFF_F32, 3, 1);
    layerdiff_begin_call(ids + 3, 1);
    record_on_host("other_file");
}

static void record_batch(void) {
    const int32_t sequences[4] = {-1, 0, 1, 1};
    layerdiff_begin_batch(ids, sequences, 2, 2);
    layerdiff_rows("out", 0, values, LAYERDIFF_F32, 4, 2);
}

static void *record_many(void *thread) {
    int first = (int)((float *)thread - values);
    for (int i = 0; i < 200; i++) layerdiff_rows("out", 1000 * first + i, values + first + i, LAYERDIFF_F32, 1, 512);
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t threads[4];
    int evaluated = 0;
    for (int i = 0; i < 4096; i++) values[i] = (float)i;
    errno = EDOM;
    if (argc < 2) return 2;
    if (!strcmp(argv[1], "layouts")) record_layouts();
    if (!strcmp(argv[1], "batch")) record_batch();
    if (!strcmp(argv[1], "many")) record_many(values);
    if (!strcmp(argv[1], "arguments")) layerdiff_rows("x", evaluated++, values, LAYERDIFF_F32, 1, 1);
    int kept = errno == EDOM;
    if (!strcmp(argv[1], "threads")) {
        for (int i = 0; i < 4; i++) pthread_create(threads + i, NULL, record_many, values + i);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    }
    if (!strcmp(argv[1], "killed")) {
        for (int i = 0; i < 4; i++) pthread_create(threads + i, NULL, record_many, values + i);
        pthread_join(threads[0], NULL);
        raise(SIGKILL);
    }
#ifndef LAYERDIFF_DISABLE
    if (!strcmp(argv[1], "full") && layerdiff_enabled()) {
        dup2(open("/dev/full", O_WRONLY), layerdiff_shared_.data);
        record_many(values);
    }
#endif
    if (!strcmp(argv[1], "waiting")) {
        record_many(values);
        puts("recording");
        fflush(stdout);
        getchar();
    }
    printf("finished %d %d\n", kept, evaluated);
    return 0;
}
