// Reads the graph IR (pyruntime/graphs/ir.py) into a Graph, and binds the GraphScheduler that
// runs it.

#include <algorithm>
#include <unordered_map>

#include "bindings/packets.h"
#include "graph/graph_scheduler.h"

namespace pyruntime {
namespace {

// Converts a member of one of ir.py's enums. `names` lists them in the order of `Enum`.
template <typename Enum>
Enum read_enum(py::handle member, std::initializer_list<std::string_view> names) {
  const auto name = member.attr("name").cast<std::string>();
  const auto* found = std::ranges::find(names, name);
  invariant(found != names.end());
  return static_cast<Enum>(found - names.begin());
}

CallNode read_call(py::handle from) {
  CallNode call;
  read(from, "model", call.model);
  read(from, "version", call.version);
  read(from, "outputs", call.outputs);
  call.on_error = read_enum<OnError>(from.attr("on_error"), {"END", "YIELD", "BLAME"});
  read(from, "matches_inputs", call.matches_inputs);
  read(from, "carries_parameters", call.carries_parameters);
  read(from, "timeout_us", call.timeout_us);
  return call;
}

decltype(Node::action) read_action(py::handle from, const py::function& make_callback_model) {
  const auto kind = py::type::handle_of(from).attr("__name__").cast<std::string>();
  if (kind == "EntryNode") return EntryNode{};
  if (kind == "PassNode") return PassNode{};
  if (kind == "OutputNode") return OutputNode{};
  if (kind == "CallNode") return read_call(from);
  if (kind == "SplitNode")
    return SplitNode{from.attr("weights").cast<std::vector<std::uint32_t>>()};
  if (kind == "CollectNode") {
    return CollectNode{from.attr("keys").cast<std::vector<std::string>>(),
                       from.attr("hard").cast<std::vector<bool>>()};
  }
  invariant(kind == "CallbackNode");
  return CallbackNode{
      make_callback_model(from).cast<std::shared_ptr<Model>>(),
      read_enum<When>(from.attr("when"), {"ALWAYS", "UNLESS_PLAIN", "FOR_TENSOR_CALLER"})};
}

Node read_node(py::handle from, const py::function& make_callback_model) {
  Node node{read_action(from, make_callback_model)};
  read(from, "label", node.label);
  node.join = read_enum<Join>(from.attr("join"), {"INNER", "OUTER", "ANY"});
  read(from, "window_us", node.window_us);
  read(from, "metric", node.metric);
  read(from, "output_prefix", node.output_prefix);
  read(from, "batch_rows", node.batching.rows);
  read(from, "batch_window_us", node.batching.window_us);
  return node;
}

Edge read_edge(py::handle from) {
  Edge edge;
  read(from, "source", edge.source);
  read(from, "target", edge.target);
  for (const py::handle names : from.attr("tensors")) {
    auto [at_source, at_target] = names.cast<std::pair<std::string, std::string>>();
    edge.tensors.push_back({std::move(at_source), std::move(at_target)});
  }
  read(from, "takes_rest", edge.takes_rest);
  read(from, "port", edge.port);
  edge.only = read_enum<Only>(from.attr("only"), {"SUCCESS", "FAILURE", "EITHER"});
  read(from, "needs_tensor", edge.needs_tensor);
  read(from, "is_trigger", edge.is_trigger);
  edge.hold = read_enum<Hold>(from.attr("hold"), {"EACH", "LATEST", "LASTING"});
  return edge;
}

// Python is asked about a name once, until a client's made-up names have filled the cache.
auto header_filter(py::function admits) {
  return [admits = std::move(admits),
          known = std::unordered_map<std::string, bool>()](const std::string& name) mutable {
    constexpr std::size_t most_names = 256;
    if (const auto found = known.find(name); found != known.end()) return found->second;
    if (known.size() == most_names) known.clear();
    return known.emplace(name, admits(py::bytes(name)).cast<bool>()).first->second;
  };
}

Graph read_graph(py::handle from, const py::function& make_callback_model) {
  GraphRules rules;
  read(from, "kind", rules.kind);
  read(from, "max_calls_per_step", rules.max_calls_per_step);
  read(from, "is_schemaless", rules.is_schemaless);
  read(from, "takes_packets", rules.takes_packets);
  read(from, "reads_headers", rules.reads_headers);
  if (const py::object admits = from.attr("admits_header"); !admits.is_none()) {
    rules.admits_header = header_filter(admits);
  }
  read(from, "max_visits", rules.max_visits);
  read(from, "max_backlog", rules.max_backlog);
  read(from, "feeds", rules.feeds);
  read(from, "key_window_us", rules.key_window_us);
  Graph graph(std::move(rules));
  const py::tuple nodes = from.attr("nodes");
  for (std::size_t index = 1; index < nodes.size(); ++index) {
    graph.add(read_node(nodes[index], make_callback_model));
  }
  for (const py::handle edge : from.attr("edges")) graph.connect(read_edge(edge));
  return graph;
}

py::list step_statistics(const GraphScheduler& scheduler) {
  py::list steps;
  for (NodeIndex index = 0; index < scheduler.graph().nodes().size(); ++index) {
    if (const auto& metric = scheduler.graph().nodes()[index].metric) {
      const NodeStatistics& counters = scheduler.node_statistics(index);
      steps.append(py::make_tuple(metric->first, metric->second, counters.success.count,
                                  counters.failure.count,
                                  counters.success.ns + counters.failure.ns));
    }
  }
  return steps;
}

}  // namespace

void bind_graphs(py::module_& module) {
  py::class_<NodeStatistics>(module, "NodeStatistics")
      .def_readonly("success", &NodeStatistics::success)
      .def_readonly("failure", &NodeStatistics::failure)
      .def_readonly("cancels", &NodeStatistics::cancels)
      .def_property_readonly(
          "last_error", [](const NodeStatistics& self) { return lossy_str(self.last_error.text); });

  py::class_<GraphScheduler, Model, std::shared_ptr<GraphScheduler>>(module, "GraphScheduler")
      .def(py::init([](Engine& engine, std::string name, std::int64_t version, Signature signature,
                       py::handle graph, const py::function& make_callback_model,
                       std::uint64_t seed) {
             return std::make_shared<GraphScheduler>(engine.core(), std::move(name), version,
                                                     std::move(signature),
                                                     read_graph(graph, make_callback_model), seed);
           }),
           py::keep_alive<1, 2>())
      .def("bind_steps", &GraphScheduler::bind_steps)
      .def("retire", &GraphScheduler::retire)
      .def("feed",
           [](GraphScheduler& self, NodeIndex entry, const HeldPacket& held) {
             auto& engine = held.engine.cast<Engine&>();
             engine.core().set_time(Engine::now());
             self.feed(entry, held.packet.share());
             engine.run_pass();
           })
      .def_property_readonly(
          "outlives_answer",
          [](GraphScheduler& self) { return self.graph().rules().outlives_answer(); })
      .def_property_readonly("dropped", &GraphScheduler::dropped)
      .def_property_readonly("refused", &GraphScheduler::refused)
      .def("node_statistics", py::overload_cast<NodeIndex>(&GraphScheduler::node_statistics),
           py::return_value_policy::reference_internal)
      .def("open_calls_of", &GraphScheduler::open_calls_of)
      .def_property_readonly("step_statistics", &step_statistics);
}

}  // namespace pyruntime
