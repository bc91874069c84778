/* A CUDA graph of what some calls put on the test's stream. */
#ifndef TEST_CUDA_GRAPH_H
#define TEST_CUDA_GRAPH_H

#include "gpu_job.h"

class Graph
{
public:
    explicit Graph(const std::function<void()> &calls)
    {
        EXPECT_EQ(CUDA_SUCCESS,
                  DRIVER(cuStreamBeginCapture)(own_stream(), CU_STREAM_CAPTURE_MODE_GLOBAL));
        calls();
        EXPECT_EQ(CUDA_SUCCESS, DRIVER(cuStreamEndCapture)(own_stream(), &graph));
        EXPECT_EQ(CUDA_SUCCESS, DRIVER(cuGraphInstantiateWithFlags)(&ready, graph, 0));
    }
    Graph(const Graph &) = delete;
    ~Graph()
    {
        DRIVER(cuGraphExecDestroy)(ready);
        DRIVER(cuGraphDestroy)(graph);
    }

    void replay(CUstream stream = own_stream()) const { ASSERT_CUDA(cuGraphLaunch, ready, stream); }

private:
    CUgraph     graph = nullptr;
    CUgraphExec ready = nullptr;
};

#endif
