// Parses PTX text.
#include "ptx.h"

#include <string_view>

Type Type::named(const std::string& name) {
  static const std::map<std::string, Type> types = {
      {"b8", {Bits, 8}},     {"b16", {Bits, 16}},     {"b32", {Bits, 32}},     {"b64", {Bits, 64}},
      {"u8", {Unsigned, 8}}, {"u16", {Unsigned, 16}}, {"u32", {Unsigned, 32}}, {"u64", {Unsigned, 64}},
      {"s8", {Signed, 8}},   {"s16", {Signed, 16}},   {"s32", {Signed, 32}},   {"s64", {Signed, 64}},
      {"f16", {F16, 16}},    {"f16x2", {F16, 32}},    {"bf16", {BF16, 16}},    {"bf16x2", {BF16, 32}},
      {"tf32", {TF32, 32}},  {"f32", {F32, 32}},      {"f64", {F64, 64}},      {"pred", {Pred, 32}}};
  auto found = types.find(name);
  return found == types.end() ? Type{} : found->second;
}

namespace {

class Parser {
 public:
  explicit Parser(const std::string& text) : p(text.c_str()) { next(); }

  Ptx module() {
    Ptx ptx;
    while (!token.empty()) {
      if (accept(".target")) {
        ptx.target = atoi(token.data() + strlen("sm_"));
        ptx.exact_target = token.back() == 'a';
        skip_line();
      } else if (accept(".version")) {
        ptx.major_version = atoi(token.data());
        next();
      } else if (token == ".address_size" || token == ".file") {
        skip_line();
      } else if (accept(".section")) {
        while (next() != "}") {}
      } else if (token == ".entry" || token == ".func") {
        ptx.functions.push_back(function());
      } else if (token == ".global" || token == ".const" || token == ".shared") {
        ptx.variables.push_back(variable());
        expect(";");
      } else if (!accept(".visible") && !accept(".extern") && !accept(".weak")) {
        fail();
      }
    }
    return ptx;
  }

 private:
  const char *p, *previous_end = nullptr;
  std::string_view token = " ";
  int line = 1;

  [[noreturn]] void fail() {
    throw Failure{INVALID_PTX, format("cannot parse '%s' on PTX line %d", std::string(token).c_str(), line)};
  }

  static bool in_word(char c) { return isalnum(u8(c)) || c == '_' || c == '$' || c == '%' || c == '.'; }

  // Returns the current token and moves on.
  std::string_view next() {
    if (token.empty()) fail();
    previous_end = p;
    for (;;) {
      if (isspace(u8(*p))) line += *p++ == '\n';
      else if (p[0] == '/' && p[1] == '/') p += strcspn(p, "\n");
      else break;
    }
    const char* start = p;
    if (*p == '"') p += 1 + strcspn(p + 1, "\"\n"), p += *p == '"';
    else if (*p == '.') for (p++; in_word(*p) && *p != '.';) p++;
    else if (in_word(*p)) while (in_word(*p) || (p[0] == ':' && p[1] == ':')) p += *p == ':' ? 2 : 1;
    else if (*p) p++;
    std::string_view current = token;
    token = {start, size_t(p - start)};
    return current;
  }

  bool accept(std::string_view wanted) { return token == wanted && (next(), true); }
  void expect(std::string_view wanted) { if (!accept(wanted)) fail(); }
  void skip_line() { p += strcspn(p, "\n"), next(); }

  u64 integer() {
    if (accept("-")) return -integer();
    if (token.empty() || !isdigit(token[0])) fail();
    return strtoull(next().data(), nullptr, 0);
  }

  // What follows a declaration's type: its name, size and contents.
  Variable declarator(Variable v) {
    v.name = next();
    if (accept("<")) v.numbered = integer(), expect(">");
    while (accept("[")) v.bytes *= token == "]" ? 0 : integer(), expect("]");
    if (accept("=")) {
      Operand given = operand();
      for (auto& item : given.kind == Operand::Group ? given.items : std::vector{given}) {
        if (item.kind == Operand::Name) fail();
        for (int i = 0; i < v.type.bits; i += 8) v.initial.push_back(item.value >> i);
      }
      v.bytes = std::max<u64>(v.bytes, v.initial.size());
    }
    return v;
  }

  Variable variable() {
    Variable v;
    v.space = next().substr(1);
    bool pointer = false;  // what follows .ptr describes the memory pointed at
    while (!token.empty() && token[0] == '.') {
      std::string word(next().substr(1));
      if (word == "ptr") pointer = true;
      else if (word == "align") v.align = std::max<u32>(v.align, integer() * !pointer);
      else if (Type::named(word).kind) v.type = Type::named(word);
      else if (!pointer) fail();
    }
    v.bytes = v.type.bits / 8;
    v.align = std::max<u32>(v.align, v.bytes);
    return declarator(v);
  }

  std::vector<Variable> parameters() {
    std::vector<Variable> all;
    if (accept("("))
      while (!accept(")")) all.push_back(variable()), accept(",");
    return all;
  }

  u32 product() {
    u32 total = integer();
    while (accept(",")) total *= integer();
    return total;
  }

  Function function() {
    Function f;
    f.entry = next() == ".entry";
    f.results = parameters();
    f.name = next();
    f.parameters = parameters();
    while (token != "{" && token != ";") {
      if (accept(".reqntid")) f.required_threads = product();
      else if (accept(".maxntid")) f.most_threads = product();
      else if (accept(".maxnreg") || accept(".minnctapersm")) integer();
      else if (!accept(".noreturn")) fail();
    }
    if (next() == "{") f.body = scope();
    return f;
  }

  Operand list(Operand::Kind kind, std::string_view close) {
    Operand o{kind};
    while (!accept(close)) o.items.push_back(operand()), accept(",");
    return o;
  }

  Operand operand() {
    if (accept("{")) return list(Operand::Group, "}");
    if (accept("(")) return list(Operand::Group, ")");
    if (accept("[")) return list(Operand::Address, "]");
    Operand o;
    char prefix = token.size() > 2 && token[0] == '0' ? tolower(token[1]) : 0;
    if (prefix == 'f' || prefix == 'd') {
      o.kind = prefix == 'f' ? Operand::Single : Operand::Double;
      o.value = strtoull(next().data() + 2, nullptr, 16);
    } else if (token == "-" || (!token.empty() && isdigit(token[0]))) {
      bool minus = accept("-"), real = token.find('.') != token.npos;
      o.kind = real ? Operand::Double : Operand::Integer;
      o.value = real ? bit_cast<u64>(atof(next().data()) * (minus ? -1 : 1)) : integer() * (minus ? -1 : 1);
    } else {
      o.negated = accept("!");
      o.name = next();
    }
    while (accept("+") || token == "-") o.value += integer();
    return accept("|") ? Operand{Operand::Group, "", 0, false, {o, operand()}} : o;
  }

  Statement instruction_or_label() {
    Statement s;
    const char* start = token.data();
    s.line = line;
    if (accept("@")) s.guard.negated = accept("!"), s.guard.name = next();
    s.name = next();
    if (accept(":")) return s.kind = Statement::Label, s;
    s.operands = list(Operand::Group, ";").items;
    for (const char* c = start; c < previous_end - 1; c++)
      if (!isspace(*c) || !isspace(c[1])) s.text += isspace(*c) ? ' ' : *c;
    if (s.text.size() > 200) s.text.replace(110, s.text.size() - 170, " ... ");
    return s;
  }

  std::vector<Statement> scope() {
    std::vector<Statement> body;
    while (!accept("}")) {
      if (accept("{")) {
        body.push_back({Statement::Scope});
        body.back().body = scope();
      } else if (token == ".loc" || token == ".pragma") {
        skip_line();
      } else if (token == ".reg" || token == ".local" || token == ".shared" || token == ".param") {
        Statement s{Statement::Declaration};
        for (s.variable = variable(); body.push_back(s), accept(",");) s.variable = declarator(s.variable);
        expect(";");
      } else if (!accept(";")) {
        body.push_back(instruction_or_label());
      }
    }
    return body;
  }
};

}  // namespace

Ptx parse_ptx(const std::string& text) { return Parser(text).module(); }
