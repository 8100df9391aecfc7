// Names, scopes, operands and calls. A called function is decoded in place of each call.
#include "decode.h"

#include <algorithm>

static u32 place(u32& used, const Variable& v) {
  u32 start = round_up(used, v.align);
  used = start + v.bytes;
  return start;
}

Decoder::Decoder(const Ptx& ptx, const Module& module, const Function& entry, Kernel& kernel) : ptx(ptx), kernel(kernel) {
  temporary(true);  // register 0 stands for an operand that is not there
  carry = temporary();
  scopes.emplace_back();
  for (auto& [variable, address] : module.globals) scopes[0][variable] = {Symbol::Memory, true, Global, address};
  for (auto& v : ptx.variables)
    if (v.space == "shared" && v.bytes) declare(v);
  for (auto& s : entry.body)
    if (s.variable.space == "shared") declare(s.variable);
  for (auto& v : ptx.variables)
    if (v.space == "shared" && !v.bytes) declare(v);  // the dynamic part comes last
  for (auto& v : entry.parameters) {
    kernel.parameters.push_back({place(kernel.parameter_bytes, v), u32(v.bytes)});
    scopes[0][v.name] = {Symbol::Memory, false, Param, kernel.parameters.back().offset};
  }
  scope(entry.body);
  guarded.guard = 0;
  emit({run_exit}, Unit::Hidden);
  for (u32 i : branches) kernel.code[i].mode = labels[kernel.code[i].mode];
  kernel.local_bytes = round_up(kernel.local_bytes, 16);
}

void Decoder::declare(const Variable& v) {
  Scope& names = scopes.back();
  if (v.space == "shared") {
    if (!scopes[0].count(v.name)) scopes[0][v.name] = {Symbol::Memory, false, Shared, SHARED_START + place(kernel.static_shared, v)};
  } else if (v.space != "reg") {
    names[v.name] = {Symbol::Memory, false, Local, place(kernel.local_bytes, v)};
  } else if (v.numbered) {
    for (u32 i = 0; i < v.numbered; i++) names[v.name + std::to_string(i)] = {Symbol::Register, v.type.wide()};
  } else {
    names[v.name] = {Symbol::Register, v.type.wide()};
  }
}

void Decoder::scope(const std::vector<Statement>& body) {
  scopes.emplace_back();
  for (auto& s : body)
    if (s.kind == Statement::Label) scopes.back()[s.name] = {Symbol::Label, false, Generic, labels.size()}, labels.push_back(0);
  for (auto& s : body) {
    if (s.kind == Statement::Label) labels[symbol(s.name).value] = kernel.code.size();
    else if (s.kind == Statement::Declaration) declare(s.variable);
    else if (s.kind == Statement::Scope) scope(s.body);
    else instruction(s);
  }
  scopes.pop_back();
}

void Decoder::instruction(const Statement& s) {
  statement = &s;
  modifiers.clear();
  size_t dot = s.name.find('.');
  name = s.name.substr(0, dot);
  for (size_t next; dot != s.name.npos; dot = next) {
    next = s.name.find('.', dot + 1);
    modifiers.push_back(s.name.substr(dot + 1, next - dot - 1));
  }
  guarded.guard = s.guard.name.empty() ? 0 : register_of(symbol(s.guard.name));
  guarded.guard_negated = s.guard.negated;
  guarded.origin = kernel.origins.size();
  kernel.origins.push_back({s.line, s.text});
  bool known = decode_arithmetic(*this) || decode_conversion(*this) || decode_tma(*this) || decode_memory(*this) ||
               decode_tensor(*this) || decode_control(*this);
  if (!known) refuse();
  if (!modifiers.empty()) refuse("." + modifiers[0]);
}

void Decoder::refuse(const std::string& why) const {
  throw Failure{NOT_SUPPORTED, format("%s: gpusim does not implement %s`%s` (PTX line %d)", kernel.name.c_str(),
                                      why.empty() ? "" : (why + " in ").c_str(), statement->text.c_str(), statement->line)};
}

bool Decoder::take(std::string_view modifier) {
  auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  return found != modifiers.end() && (modifiers.erase(found), true);
}

int Decoder::choose(std::initializer_list<std::string_view> options) {
  for (auto& option : options)
    if (take(option)) return &option - options.begin();
  return -1;
}

void Decoder::ignore(std::initializer_list<std::string_view> options) {
  for (auto option : options) take(option);
}

std::string Decoder::take_prefixed(std::string_view prefix) {
  for (std::string modifier : modifiers)
    if (modifier.compare(0, prefix.size(), prefix) == 0) return take(modifier), modifier;
  return "";
}

Type Decoder::type() {
  for (std::string modifier : modifiers)
    if (Type found = Type::named(modifier); found.kind) return take(modifier), found;
  refuse("the type");
}

Space Decoder::space() {
  constexpr Space SPACES[] = {Generic, Global, Global, Shared, Shared, Local, Param, Param, Param};
  return SPACES[1 + choose({"global", "const", "shared", "shared::cta", "local", "param", "param::entry", "param::func"})];
}

const Operand& Decoder::operand(size_t i) const {
  if (i >= operands()) refuse("so few operands");
  return statement->operands[i];
}

std::vector<Operand> Decoder::items(size_t i) const {
  return operand(i).kind == Operand::Group ? operand(i).items : std::vector{operand(i)};
}

u64 Decoder::immediate(size_t i) const {
  if (operand(i).kind != Operand::Integer) refuse("a register for a constant");
  return operand(i).value;
}

Decoder::Symbol& Decoder::symbol(const std::string& wanted) {
  for (auto names = scopes.rbegin(); names != scopes.rend(); ++names)
    if (auto found = names->find(wanted); found != names->end()) return found->second;
  Special special = special_register(wanted);
  if (!special.value) refuse("'" + wanted + "'");
  special.reg = temporary();
  kernel.specials.push_back(special);
  return scopes[0][wanted] = {Symbol::Register, false, Generic, special.reg};
}

Reg Decoder::temporary(bool wide) {
  Reg reg = kernel.file_bytes;
  kernel.file_bytes += LANES * (wide ? 8 : 4);
  return reg;
}

Reg Decoder::register_of(Symbol& s) {
  if (s.kind != Symbol::Register) refuse("this operand");
  return s.value ? s.value : s.value = temporary(s.wide);
}

Reg Decoder::constant(u64 value, bool wide) {
  Reg& reg = constants[{wide ? value : u32(value), wide}];
  if (!reg) kernel.constants.push_back({reg = temporary(wide), value, wide});
  return reg;
}

static u64 literal(const Operand& o, Type type) {
  if (type.kind == Type::Pred) return -u64(o.value != 0);
  if (o.kind == Operand::Double && type.kind == Type::F32) return bit_cast<u32>(float(bit_cast<double>(o.value)));
  if (o.kind == Operand::Single && type.kind == Type::F64) return bit_cast<u64>(double(bit_cast<float>(u32(o.value))));
  return o.value;
}

Reg Decoder::read(const Operand& o, Type type) {
  if (o.kind == Operand::Group && o.items.size() == 1) return read(o.items[0], type);
  if (o.kind == Operand::Group || o.kind == Operand::Address) refuse("this operand");
  if (o.kind != Operand::Name) return constant(literal(o, type), type.wide());
  Symbol& s = symbol(o.name);
  if (s.kind == Symbol::Memory) return constant(s.value + o.value, type.wide());
  if (o.value) refuse("an offset on a register");
  Reg reg = register_of(s);
  if (o.negated) return before(MAP(u32, u32, ~a), reg);
  if (s.wide == type.wide()) return reg;
  return before(s.wide ? MAP(u32, u64, a) : MAP(u64, u32, a), reg, 0, type.wide());
}

Reg Decoder::write(const Operand& o, Type type) {
  if (o.kind == Operand::Group && o.items.size() == 1) return write(o.items[0], type);
  if (o.name == "_") return temporary(type.wide());
  Symbol& s = symbol(o.name);
  if (s.wide == type.wide()) return register_of(s);
  if (!s.wide) refuse("a narrow result");
  Reg narrow = temporary();
  after({type.kind == Type::Signed ? MAP(i64, i32, a) : MAP(u64, u32, a), register_of(s), narrow});
  return narrow;
}

Address Decoder::address(const Operand& o, Space& space) {
  if (o.kind != Operand::Address || o.items.empty()) refuse("this address");
  Operand base = o.items[0];
  i32 offset = 0;
  if (base.kind == Operand::Name) {
    if (symbol(base.name).kind == Symbol::Memory) space = symbol(base.name).space;
    if (i64(base.value) != i32(base.value)) refuse("so large an offset");
    offset = base.value, base.value = 0;
  }
  return {read(base, space == Global || space == Generic ? B64 : B32), offset};
}

void Decoder::set_list(Op& op, std::vector<Reg> registers) {
  op.count = registers.size();
  op.list = kernel.lists.emplace_back(std::move(registers)).data();
}

void Decoder::emit(Op op, Unit unit) {
  if (!op.run) refuse();
  op.unit = unit, op.guard = guarded.guard, op.guard_negated = guarded.guard_negated, op.origin = guarded.origin;
  kernel.code.push_back(op);
  if (unit == Unit::Hidden) return;
  for (const Op& step : afterwards) emit(step, Unit::Hidden);
  afterwards.clear();
}

Reg Decoder::before(Handler run, Reg a, Reg b, bool wide, u32 mode) {
  Op op{run, temporary(wide), a, b};
  op.mode = mode;
  emit(op, Unit::Hidden);
  return op.d;
}

void Decoder::jump(u32 label) {
  Op op{run_branch};
  op.mode = label;
  branches.push_back(kernel.code.size());
  emit(op, Unit::Other);
}

void Decoder::branch(const Operand& label) { jump(symbol(label.name).value); }

void Decoder::leave() { returns.empty() ? emit({run_exit}, Unit::Other) : jump(returns.back()); }

void Decoder::call() {
  bool has_results = operand(0).kind == Operand::Group;
  std::vector<Operand> given = has_results ? items(0) : std::vector<Operand>{};
  std::string callee = operand(has_results).name;
  if (operands() > 1u + has_results)
    for (auto& argument : items(1 + has_results)) given.push_back(argument);

  if (Op op{system_call(callee)}; op.run) {
    std::vector<Reg> addresses;
    for (size_t i = has_results; i < given.size(); i++) addresses.push_back(symbol(given[i].name).value);
    set_list(op, addresses);
    return emit(op, Unit::Other);
  }
  auto defines = [&](const Function& f) { return f.name == callee && !f.body.empty(); };
  auto f = std::find_if(ptx.functions.begin(), ptx.functions.end(), defines);
  if (f == ptx.functions.end() || returns.size() > 16 || !modifiers.empty() ||
      given.size() != f->results.size() + f->parameters.size())
    refuse();
  u32 end = labels.size();
  labels.push_back(0);
  if (guarded.guard) guarded.guard_negated ^= true, jump(end);
  Scope formals;
  auto argument = given.begin();
  for (auto* variables : {&f->results, &f->parameters})
    for (auto& v : *variables) formals[v.name] = symbol(argument++->name);
  scopes.push_back(formals), returns.push_back(end);
  scope(f->body);
  scopes.pop_back(), returns.pop_back();
  labels[end] = kernel.code.size();
}

// A cubin runs on later GPUs of its own generation, and PTX on any later GPU, unless the target is exact.
static void check_target(const Ptx& ptx, bool compiled) {
  int device = settings().capability;
  if (ptx.target > device || (ptx.exact_target && ptx.target != device) || (compiled && ptx.target / 10 != device / 10))
    throw Failure{NO_BINARY_FOR_GPU, format("the code is for sm_%d, and the GPU is sm_%d", ptx.target, device)};
}

// A driver runs the cubins of every toolkit up to the last of its own major version. PTX 8 came with CUDA 12 and
// PTX 9 with CUDA 13, and Triton writes the newest that its ptxas takes.
static void check_toolkit(const Ptx& ptx) {
  int toolkit = ptx.major_version + 4, driver = settings().driver_version / 1000;
  if (toolkit > driver)
    throw Failure{INVALID_IMAGE, format("the cubin was built by CUDA %d, and the driver is for CUDA %d", toolkit, driver)};
}

Module load_module(const void* data) {
  Image image = read_image(data);
  Ptx ptx = parse_ptx(image.ptx);
  check_target(ptx, image.compiled);
  if (image.compiled) check_toolkit(ptx);
  Module module;
  for (auto& v : ptx.variables) {
    if (v.space == "shared") continue;
    u8* host = heap::find(module.globals[v.name] = heap::allocate(v.bytes), v.bytes);
    std::fill(std::copy(v.initial.begin(), v.initial.end(), host), host + v.bytes, 0);
  }
  for (auto& f : ptx.functions) {
    if (!f.entry) continue;
    Kernel& k = *(module.kernels[f.name] = std::make_shared<Kernel>());
    k.name = f.name, k.source_lines = image.source_lines;
    k.ptx_hash = std::hash<std::string>()(image.ptx);
    k.registers = image.registers[f.name], k.stack_bytes = image.stack_bytes[f.name];
    k.required_threads = f.required_threads;
    k.most_threads = std::min<u32>(f.most_threads, 65536 / LANES / round_up(std::max(k.registers, 8u), 8) / 4 * 4 * LANES);
    Decoder(ptx, module, f, k);
    k.allowed_shared = (48 << 10) - k.static_shared;
  }
  return module;
}
