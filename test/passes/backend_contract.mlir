// RUN: torchloom-opt %s --split-input-file --verify-diagnostics --torch-lower-to-backend-contract

func.func @main(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<*,f32> {
  // expected-error @below {{'torch.aten.unheard_of' is not supported}}
  %0 = torch.aten.unheard_of %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<*,f32>
  // expected-error @below {{'relu' is not supported}}
  %1 = torch.operator "relu"(%0) : (!torch.vtensor<*,f32>) -> !torch.vtensor<*,f32>
  return %1 : !torch.vtensor<*,f32>
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[2,3],f32> {
  // expected-error @below {{'torch.aten.unheard_of_' is not supported}}
  %0 = torch.operator "torch.aten.unheard_of_"(%x) : (!torch.vtensor<[2,3],f32>) -> !torch.vtensor<*,f32>
  return %x : !torch.vtensor<[2,3],f32>
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[2,4],f32> {
  // expected-error @below {{the result is declared as !torch.vtensor<[2,4],f32>, but is !torch.vtensor<[2,3],f32>}}
  %0 = torch.aten.relu %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<[2,4],f32>
  return %0 : !torch.vtensor<[2,4],f32>
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[2,3],f16> {
  // expected-error @below {{the result is declared as !torch.vtensor<[2,3],f16>}}
  %0 = torch.aten.relu %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<[2,3],f16>
  return %0 : !torch.vtensor<[2,3],f16>
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) -> !torch.vtensor<[6],f32> {
  // expected-error @below {{the result is declared as !torch.vtensor<[6],f32>, but is !torch.vtensor<[3,2],f32>}}
  %0 = torch.aten.t %x : !torch.vtensor<[2,3],f32> -> !torch.vtensor<[6],f32>
  return %0 : !torch.vtensor<[6],f32>
}

// -----

func.func @main(%x: !torch.vtensor<[1],f32>) -> !torch.int {
  // expected-error @below {{the result is declared as !torch.int, but is !torch.float}}
  %0 = torch.aten.item %x : !torch.vtensor<[1],f32> -> !torch.int
  return %0 : !torch.int
}

// -----

// expected-error @below {{the rank of argument 0 is unknown}}
func.func @main(%x: !torch.vtensor<*,f32>) {
  return
}

// -----

// expected-error @below {{the dtype of argument 0 is unknown}}
func.func @main(%x: !torch.vtensor<[2],unk>) {
  return
}

// -----

// expected-error @below {{argument 0 must be a tensor or a number, but is !torch.list<int>}}
func.func @main(%sizes: !torch.list<int>) {
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2],f32>, %dim: !torch.int) -> !torch.vtensor<*,f32> {
  // expected-error @below {{the rank of the result of 'torch.aten.unsqueeze' is unknown}}
  %0 = torch.aten.unsqueeze %x, %dim : !torch.vtensor<[2],f32>, !torch.int -> !torch.vtensor<*,f32>
  return %0 : !torch.vtensor<*,f32>
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  %none = torch.constant.none
  %half = torch.constant.int 5
  // expected-error @below {{must be one of float16, but is float32}}
  torch.aten._assert_tensor_metadata %x, %none, %none, %half, %none, %none : !torch.vtensor<[2,3],f32>, !torch.none, !torch.none, !torch.int, !torch.none, !torch.none
  return
}

// -----

func.func @main(%x: !torch.vtensor<[1,1,8,8],f32>) -> !torch.vtensor<[1,1,8,8],f32> {
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %false = torch.constant.bool false
  %none = torch.constant.none
  %kernel = torch.prim.ListConstruct %int3, %int3 : (!torch.int, !torch.int) -> !torch.list<int>
  %stride = torch.prim.ListConstruct %int1, %int1 : (!torch.int, !torch.int) -> !torch.list<int>
  %padding = torch.prim.ListConstruct %int2, %int2 : (!torch.int, !torch.int) -> !torch.list<int>
  // expected-error @below {{padding must be at most half of kernel_size [3, 3], but is [2, 2]}}
  %0 = torch.aten.avg_pool2d %x, %kernel, %stride, %padding, %false, %false, %none : !torch.vtensor<[1,1,8,8],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.bool, !torch.none -> !torch.vtensor<[1,1,8,8],f32>
  return %0 : !torch.vtensor<[1,1,8,8],f32>
}
