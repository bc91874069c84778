/* tutti_torch._backend. It is the only source, since PyTorch's headers take long to compile. */
#include "backend.h"
#include "mappable.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace
{

/* Lets Ctrl-C end a wait. */
void interrupt()
{
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals())
        throw py::error_already_set();
}

auto describe(const tutti::Outcome &outcome, tutti::Duration timeout)
{
    return std::tuple(tutti::Backend::from_outcome(outcome, timeout), outcome.lost, outcome.joined,
                      outcome.step);
}

/* With `joiners` it is a grow. */
auto recover(tutti::Backend &backend, uint64_t step, const std::vector<uint32_t> &excluded,
             bool any_size, std::optional<uint32_t> joiners)
{
    if (!joiners)
        backend.give_up();
    return describe(backend.recover(joiners ? tutti_team_grow_post : tutti_team_shrink_post,
                                    {.value      = step,
                                     .excluded   = excluded.data(),
                                     .n_excluded = uint32_t(excluded.size()),
                                     .joiners    = joiners.value_or(0),
                                     .flags      = any_size ? TUTTI_RECOVERY_ANY_SIZE : 0U},
                                    interrupt),
                    backend.getBackendOptions()->timeout);
}

auto join(const std::string &ticket, tutti::Duration timeout)
{
    const auto       context = tutti::share_context();
    tutti_recovery_h recovery;
    tutti::check(tutti_team_join_post(context.get(), ticket.data(), ticket.size(), 0, &recovery));
    return describe(tutti::await_recovery(recovery, tutti::Backend::limit(timeout), interrupt),
                    timeout);
}

py::list describe(const tutti::Record::Shapes &shapes)
{
    py::list all;
    for (const auto &[sizes, type] : shapes)
        all.append(py::make_tuple(std::vector(sizes.begin(), sizes.end()), c10::toString(type)));
    return all;
}

py::list records()
{
    using namespace py::literals;
    const auto object = py::module_::import("types").attr("SimpleNamespace");
    py::list   all;
    std::map<const tutti::RecordedGroup *, py::object> groups;
    for (const tutti::Record &call : tutti::Recorder::instance().records()) {
        const tutti::RecordedGroup &group     = *call.group;
        py::object                 &described = groups[&group]; /* Its list of ranks may be long. */
        if (!described)
            described = object("name"_a = group.name, "description"_a = group.description,
                               "ranks"_a = group.ranks, "rank"_a = group.rank);
        all.append(object("group"_a = described, "title"_a = call.title,
                          "inputs"_a = describe(call.inputs), "outputs"_a = describe(call.outputs),
                          "timeout"_a = call.timeout, "on_gpu"_a = call.on_gpu,
                          "peer"_a = call.peer, "id"_a = call.id,
                          "collectives"_a = call.collectives, "messages"_a = call.messages,
                          "created_ns"_a = call.created_ns, "ended_ns"_a = call.ended_ns,
                          "failed"_a = call.failed));
    }
    return all;
}

} // namespace

PYBIND11_MODULE(_backend, module)
{
    using tutti::Backend;
    using Options    = Backend::GroupOptions;
    using WithoutGil = py::call_guard<py::gil_scoped_release>;

    py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "Options")
        .def("__deepcopy__", [](const Options &options, const py::dict & /* memo */) {
            return c10::make_intrusive<Options>(options);
        });

    /* Of a backend that can split, PyTorch also expects the two attributes. */
    py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
        .def_property_readonly("options", &Backend::getBackendOptions)
        .def("check", &Backend::check_health, WithoutGil())
        .def("follow_nccl", &Backend::follow_nccl)
        .def("subset", &Backend::subset, WithoutGil())
        .def("recover", recover, WithoutGil())
        .def("ticket", [](Backend &backend) { return py::bytes(backend.ticket()); })
        .def("perform_nocolor_split", [](const Backend &, const py::object & /* device */) {});

    module.def("records", records);
    py::register_exception<tutti::Dropped>(module, "Dropped", PyExc_RuntimeError);
    module.def("create", Backend::from_store, WithoutGil());
    module.def("unconfigured", Backend::unconfigured, WithoutGil());
    module.def("join", join, WithoutGil());
    module.def("use_mappable_memory",
               [](bool on) { tutti::MappableAllocator::instance().enable(on); });
    module.def("finish", Backend::finish_all, WithoutGil());
}
