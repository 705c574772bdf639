// RUN: torchloom-opt %s --split-input-file --verify-diagnostics --convert-torch-to-loom

func.func @main(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[3,2],f32> {
  // expected-error @below {{must be decomposed first}}
  %0 = torch.aten.t %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<[3,2],f32>
  return %0 : !torch.vtensor<[3,2],f32>
}

// -----

// expected-error @below {{ranks and dtypes must be known}}
func.func @main(%x: !torch.vtensor<*,f32>) {
  return
}

// -----

// expected-error @below {{a program takes and gives tensors and numbers, not !torch.list<int>}}
func.func @main(%sizes: !torch.list<int>) {
  return
}

// -----

// expected-error @below {{a program takes and gives tensors and numbers, not !torch.none}}
func.func @main() -> !torch.none {
  %none = torch.constant.none
  return %none : !torch.none
}

// -----

// expected-error @below {{is too large}}
func.func @main(%x: !torch.vtensor<[99999999999,99999999999],f32>) {
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{cannot be mixed with torch ops}}
  %0 = arith.constant 1 : index
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>, %dims: !torch.int) -> !torch.vtensor<[1,2,3],f32> {
  // expected-error @below {{must be a constant, but is known only at run time}}
  %0 = torch.aten.unsqueeze %x, %dims : !torch.vtensor<[2,3],f32>, !torch.int -> !torch.vtensor<[1,2,3],f32>
  return %0 : !torch.vtensor<[1,2,3],f32>
}
