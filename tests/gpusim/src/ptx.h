// A cubin's PTX as a syntax tree.
#pragma once
#include <map>

#include "common.h"

struct Type {
  enum Kind { None, Bits, Unsigned, Signed, Pred, F16, BF16, TF32, F32, F64 } kind = None;
  int bits = 0;  // of the whole, so 32 for f16x2

  static Type named(const std::string& name);
  bool integer() const { return kind == Bits || kind == Unsigned || kind == Signed; }
  bool half() const { return kind == F16 || kind == BF16; }
  bool wide() const { return bits == 64; }
};
constexpr Type B16{Type::Bits, 16}, B32{Type::Bits, 32}, B64{Type::Bits, 64};
constexpr Type PRED{Type::Pred, 32}, FLOAT{Type::F32, 32};

struct Operand {
  // A Group is {a, b}, (a, b) or a|b. An Address is [a], with any coordinates as a second item.
  enum Kind { Name, Integer, Single, Double, Group, Address } kind = Name;
  std::string name;
  u64 value = 0;  // a number's bits, or what is added to a name
  bool negated = false;
  std::vector<Operand> items;
};

struct Variable {
  std::string space, name;
  Type type;
  u32 align = 1, numbered = 0;  // %r<9> is numbered 9
  u64 bytes = 0;                // 0 for an array with no size
  std::vector<u8> initial;
};

struct Statement {
  enum Kind { Instruction, Label, Declaration, Scope } kind = Instruction;
  std::string name, text;
  int line = 0;
  Operand guard;
  std::vector<Operand> operands;
  Variable variable;
  std::vector<Statement> body;
};

struct Function {
  std::string name;
  bool entry = false;
  std::vector<Variable> results, parameters;
  std::vector<Statement> body;
  u32 required_threads = 0, most_threads = 1024;
};

struct Ptx {
  int major_version = 0, target = 0;
  bool exact_target = false;  // as in sm_90a
  std::vector<Variable> variables;
  std::vector<Function> functions;
};
Ptx parse_ptx(const std::string& text);

struct Image {
  bool compiled = false;  // a cubin, where the other kind of image is PTX text
  std::string ptx;
  std::map<std::string, u32> registers, stack_bytes;  // by kernel, as ptxas counted them
  std::map<int, std::string> source_lines;            // by line of the PTX
};
Image read_image(const void* image);
