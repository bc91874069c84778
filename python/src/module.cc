/* tutti_torch._backend. It is the only source, since PyTorch's headers take long to compile. */
#include "backend.h"
#include "mappable.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

PYBIND11_MODULE(_backend, module)
{
    using tutti::Backend;
    using Options = Backend::GroupOptions;

    py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "Options")
        .def("__deepcopy__", [](const Options &options, const py::dict & /* memo */) {
            return c10::make_intrusive<Options>(options);
        });

    /* Of a backend that can split, PyTorch also expects the two attributes. */
    py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
        .def_property_readonly("options", &Backend::getBackendOptions)
        .def("check", &Backend::check_health, py::call_guard<py::gil_scoped_release>())
        .def("perform_nocolor_split", [](const Backend &, const py::object & /* device */) {});

    module.def("create", [](const c10d::DistributedBackendOptions &group) {
        const py::gil_scoped_release without_gil;
        const auto                  &ranks = group.global_ranks_in_group;
        return c10::make_intrusive<Backend>(
            group.store, group.group_rank, group.group_size,
            std::chrono::round<tutti::Duration>(std::chrono::duration<double>(group.timeout)),
            group.group_id, std::vector<uint64_t>(ranks.begin(), ranks.end()));
    });
    module.def("use_mappable_memory",
               [](bool on) { tutti::MappableAllocator::instance().enable(on); });
    module.def("finish", Backend::finish_all, py::call_guard<py::gil_scoped_release>());
}
