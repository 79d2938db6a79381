/* Runs a model on one value with the library registered: load LIBRARY MODEL. */
#include <onnxruntime_c_api.h>
#include <stdio.h>

#define CHECK(call) if ((status = (call))) return fputs(ort->GetErrorMessage(status), stderr), 1

int main(int argc, char **argv) {
    const OrtApi *ort = OrtGetApiBase()->GetApi(17);
    OrtStatus *status;
    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtMemoryInfo *memory;
    OrtValue *input, *output = NULL;
    float x = -1e-8f, *y;
    int64_t shape[] = {1};
    const char *names[] = {"x", "y"};
    CHECK(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "load", &environment));
    CHECK(ort->CreateSessionOptions(&options));
    CHECK(ort->RegisterCustomOpsLibrary_V2(options, argv[1]));
    CHECK(ort->CreateSession(environment, argv[2], options, &session));
    ort->ReleaseSessionOptions(options);
    CHECK(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
    CHECK(ort->CreateTensorWithDataAsOrtValue(memory, &x, sizeof x, shape, 1,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
    CHECK(ort->Run(session, NULL, names, (const OrtValue *const *)&input, 1, names + 1, 1, &output));
    CHECK(ort->GetTensorMutableData(output, (void **)&y));
    printf("%g\n", *y);
    return 0;
}
