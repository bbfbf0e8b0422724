// Uses the export of `Tracker` from C++: an instance on each thread, outputs as inputs, and inputs that do not fit.
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "model.h"

#define CHECK(condition) ((condition) ? 0 : (fprintf(stderr, "%d: %s\n", __LINE__, model_message()), exit(1), 0))

static const int64_t sizes[] = {4}, one = 1;

static void count_calls(const char *weights, float *last) {
    model *instance;
    CHECK(model_open(weights, &instance) == MODEL_OK);
    std::vector<float> first = {1, 2, 3, 4};
    model_value inputs[MODEL_INPUTS] = {{MODEL_FLOAT32, 1, sizes, first.data()}, {MODEL_INT64, 0, nullptr, &one}};
    model_value outputs[MODEL_OUTPUTS];
    for (int64_t call = 1; call <= 200; call++) {
        CHECK(model_run(instance, inputs, outputs) == MODEL_OK);
        CHECK(*static_cast<const int64_t *>(outputs[1].data) == call);
        std::vector<float>().swap(first); // The state must not point into it.
        inputs[0] = outputs[0];
    }
    *last = *static_cast<const float *>(outputs[0].data);
    model_close(instance);
}

int main(int, char **arguments) {
    float last[3];
    std::vector<std::thread> threads;
    for (float &result : last) threads.emplace_back(count_calls, arguments[1], &result);
    for (std::thread &thread : threads) thread.join();
    CHECK(last[0] == last[1] && last[1] == last[2]);

    model *instance;
    CHECK(model_open(nullptr, &instance) == MODEL_LOAD_ERROR && !instance);
    CHECK(model_open(arguments[1], &instance) == MODEL_OK);
    const float data[5] = {};
    const int64_t negative[] = {-1}, huge[] = {INT64_MAX / 2};
    const model_value wrong[] = {
        {MODEL_FLOAT64, 1, sizes, data},    {MODEL_FLOAT32, 0, sizes, data},
        {MODEL_FLOAT32, 1, nullptr, data},  {MODEL_FLOAT32, 1, negative, data},
        {MODEL_FLOAT32, 1, huge, data},     {MODEL_FLOAT32, 1, sizes, nullptr},
        {MODEL_NONE, 1, sizes, data},       {MODEL_FLOAT32, 1, sizes, reinterpret_cast<const char *>(data) + 1},
    };
    model_value outputs[MODEL_OUTPUTS];
    for (const model_value &x : wrong) {
        model_value inputs[] = {x, {MODEL_INT64, 0, nullptr, &one}};
        CHECK(model_run(instance, inputs, outputs) == MODEL_INPUT_ERROR && outputs[0].type == MODEL_NONE);
        CHECK(!strncmp(model_message(), "InputError: x ", 14));
    }
    CHECK(model_run(instance, nullptr, outputs) == MODEL_INPUT_ERROR);
    model_close(instance);
    printf("last = %.9g\n", last[0]);
}
