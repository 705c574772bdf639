// RUN: torchloom-opt %s --mlir-print-op-generic -o %t
// RUN: FileCheck %s --check-prefix GENERIC --input-file %t
// RUN: torchloom-opt %t | FileCheck %s

// Each line is in torch-mlir's syntax, and comes back unchanged through the generic form.

// GENERIC: "torch.constant.int"() <{value = -3 : i64}> : () -> !torch.int
// GENERIC: "torch.constant.bool"() <{value = true}> : () -> !torch.bool
// GENERIC: "torch.prim.ListConstruct"(%int, %int) : (!torch.int, !torch.int) -> !torch.list<int>
// GENERIC: "torch.aten.relu"(%x) : (!torch.vtensor<[1,?,4],f32>) -> !torch.vtensor<*,f32>
// GENERIC: "torch.operator"(%x) <{name = "torch.aten.novel"}>

// CHECK: func.func private @types(!torch.vtensor, !torch.vtensor<*,f32>, !torch.vtensor<[],si64>, !torch.vtensor<[0,?],unk>, !torch.vtensor<[2],bf16>, !torch.vtensor<[2],ui8>, !torch.vtensor<[2],i1>)
func.func private @types(!torch.vtensor, !torch.vtensor<*,f32>, !torch.vtensor<[],si64>, !torch.vtensor<[0,?],unk>, !torch.vtensor<[2],bf16>, !torch.vtensor<[2],ui8>, !torch.vtensor<[2],i1>)
// CHECK: func.func private @containers(!torch.list<vtensor>, !torch.list<optional<vtensor<[2],f16>>>, !torch.optional<list<int>>, !torch.number)
func.func private @containers(!torch.list<vtensor>, !torch.list<optional<vtensor<[2],f16>>>, !torch.optional<list<int>>, !torch.number)

// CHECK: func.func @ops(%x: !torch.vtensor<[1,?,4],f32>) -> !torch.vtensor<*,f32> {
func.func @ops(%x: !torch.vtensor<[1,?,4],f32>) -> !torch.vtensor<*,f32> {
  // CHECK: %int = torch.constant.int -3
  %int = torch.constant.int -3
  // CHECK: %half = torch.constant.float 5.000000e-01
  %half = torch.constant.float 5.000000e-01
  // CHECK: %true = torch.constant.bool true
  %true = torch.constant.bool true
  // CHECK: %str = torch.constant.str "bilinear"
  %str = torch.constant.str "bilinear"
  // CHECK: %cpu = torch.constant.device "cpu"
  %cpu = torch.constant.device "cpu"
  // CHECK: %none = torch.constant.none
  %none = torch.constant.none
  // CHECK: %maybe = torch.derefine %none : !torch.none to !torch.optional<int>
  %maybe = torch.derefine %none : !torch.none to !torch.optional<int>
  // CHECK: %list = torch.prim.ListConstruct %int, %int : (!torch.int, !torch.int) -> !torch.list<int>
  %list = torch.prim.ListConstruct %int, %int : (!torch.int, !torch.int) -> !torch.list<int>
  // CHECK: %empty = torch.prim.ListConstruct  : () -> !torch.list<int>
  %empty = torch.prim.ListConstruct  : () -> !torch.list<int>
  // CHECK: %first, %second = torch.prim.ListUnpack %list : !torch.list<int> -> !torch.int, !torch.int
  %first, %second = torch.prim.ListUnpack %list : !torch.list<int> -> !torch.int, !torch.int
  // CHECK: %literal = torch.vtensor.literal(dense<[1, -2]> : tensor<2xsi64>) : !torch.vtensor<[2],si64>
  %literal = torch.vtensor.literal(dense<[1, -2]> : tensor<2xsi64>) : !torch.vtensor<[2],si64>
  // CHECK: %relu = torch.aten.relu %x : !torch.vtensor<[1,?,4],f32> -> !torch.vtensor<*,f32>
  %relu = torch.aten.relu %x : !torch.vtensor<[1,?,4],f32> -> !torch.vtensor<*,f32>
  // CHECK: %values, %indices = torch.aten.adaptive_max_pool2d %x, %list : !torch.vtensor<[1,?,4],f32>, !torch.list<int> -> !torch.vtensor<*,f32>, !torch.vtensor<*,si64>
  %values, %indices = torch.aten.adaptive_max_pool2d %x, %list : !torch.vtensor<[1,?,4],f32>, !torch.list<int> -> !torch.vtensor<*,f32>, !torch.vtensor<*,si64>
  // CHECK: %operator = torch.operator "torch.aten.novel"(%x) : (!torch.vtensor<[1,?,4],f32>) -> !torch.vtensor<*,f32>
  %operator = torch.operator "torch.aten.novel"(%x) : (!torch.vtensor<[1,?,4],f32>) -> !torch.vtensor<*,f32>
  // CHECK: %unknown = torch.aten.unheard_of %x, %half : !torch.vtensor<[1,?,4],f32>, !torch.float -> !torch.vtensor<*,f32>
  %unknown = torch.aten.unheard_of %x, %half : !torch.vtensor<[1,?,4],f32>, !torch.float -> !torch.vtensor<*,f32>
  // CHECK: %symbol = torch.symbolic_int "s0" {min_val = 2, max_val = 9223372036854775807} : !torch.int
  %symbol = torch.symbolic_int "s0" {min_val = 2, max_val = 9223372036854775807} : !torch.int
  // CHECK: torch.bind_symbolic_shape %x, [%symbol], affine_map<()[s0] -> (1, s0, 4)> : !torch.vtensor<[1,?,4],f32>
  torch.bind_symbolic_shape %x, [%symbol], affine_map<()[s0] -> (1, s0, 4)> : !torch.vtensor<[1,?,4],f32>
  // CHECK: torch.runtime.assert %true, "it must hold"
  torch.runtime.assert %true, "it must hold"
  // CHECK: %cast = torch.tensor_static_info_cast %x : !torch.vtensor<[1,?,4],f32> to !torch.vtensor<*,f32>
  %cast = torch.tensor_static_info_cast %x : !torch.vtensor<[1,?,4],f32> to !torch.vtensor<*,f32>
  // CHECK: return %cast : !torch.vtensor<*,f32>
  return %cast : !torch.vtensor<*,f32>
}
