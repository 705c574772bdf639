// RUN: torchloom-opt %s --split-input-file --verify-diagnostics

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{expects 1 operands, but has 2}}
  %0 = torch.aten.relu %x, %x : !torch.vtensor<[2,3],f32>, !torch.vtensor<[2,3],f32> -> !torch.vtensor<*,f32>
  return
}

// -----

func.func @main(%n: !torch.int) {
  // expected-error @below {{operand 'self' must be Tensor, but is !torch.int}}
  %0 = torch.aten.relu %n : !torch.int -> !torch.vtensor<*,f32>
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{result must be Tensor, but is !torch.int}}
  %0 = torch.aten.relu %x : !torch.vtensor<[2,3],f32> -> !torch.int
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{cannot put !torch.vtensor<[2,3],f32> in}}
  %0 = torch.prim.ListConstruct %x : (!torch.vtensor<[2,3],f32>) -> !torch.list<optional<int>>
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{operand must be t[]}}
  %0 = torch.prim.ListUnpack %x : !torch.vtensor<[2,3],f32> -> !torch.int
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{cannot cast !torch.vtensor<[2,3],f32> to !torch.int}}
  %0 = torch.tensor_static_info_cast %x : !torch.vtensor<[2,3],f32> to !torch.int
  return
}

// -----

func.func @main(%x: !torch.vtensor<[2,3],f32>) {
  // expected-error @below {{cannot cast}}
  %0 = torch.derefine %x : !torch.vtensor<[2,3],f32> to !torch.optional<int>
  return
}

// -----

func.func @main() {
  // expected-error @below {{must give !torch.int, not !torch.float}}
  %0 = "torch.constant.int"() <{value = 1}> : () -> !torch.float
  return
}

// -----

func.func @main() {
  // expected-error @below {{needs a property 'value'}}
  %0 = "torch.constant.int"() : () -> !torch.int
  return
}

// -----

func.func @main() {
  // expected-error @below {{type tensor<2xi4> is not supported}}
  %0 = torch.vtensor.literal(dense<1> : tensor<2xi4>) : !torch.vtensor<[2],si8>
  return
}

// -----

func.func @main() -> !torch.int {
  // expected-error @below {{may be used only by}}
  %0 = torch.symbolic_int "s0" {min_val = 0, max_val = 9} : !torch.int
  return %0 : !torch.int
}

// -----

// expected-error @below {{cannot have torchloom.scalar on tensor<2xi64>}}
func.func @main(%x: tensor<2xi64> {torchloom.scalar}) {
  return
}

// -----

// expected-error @below {{is too large}}
func.func @main(%x: tensor<99999999999x99999999999xf32>) {
  return
}

// -----

// expected-error @below {{must end with a terminator}}
func.func @main() {
  %0 = torch.constant.none
}

// -----

// expected-error @below {{must have a single block}}
func.func @main() {
  cf.br ^next
  ^next:
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @below {{expected type of bb argument #0 (f64)}}
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]} ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) {
  ^bb0(%a: f64, %b: f32):
    linalg.yield %b : f32
  } -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @below {{has results (tensor<5xf32>), but needs (tensor<4xf32>)}}
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]} ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    linalg.yield %a : f32
  } -> tensor<5xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]} ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    %i = linalg.index 0 : index
    // expected-error @below {{has operands (index), but needs (f32)}}
    linalg.yield %i : index
  } -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]} ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    // expected-error @below {{must name one of 1 enclosing loops}}
    %i = linalg.index 1 : index
    linalg.yield %a : f32
  } -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>, %short: tensor<2xf32>) {
  // expected-error @below {{to be 2, but found 4}}
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]} ins(%short : tensor<2xf32>) outs(%x : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    linalg.yield %a : f32
  } -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @below {{greater than or equal to 5, but found 4}}
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i + 1)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]} ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    linalg.yield %a : f32
  } -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>, %i: index) {
  // expected-error @below {{needs 1 indices, but has 2}}
  %0 = tensor.extract %x[%i, %i] : tensor<4xf32>
  return
}

// -----

func.func @main() {
  // expected-error @below {{needs 1 sizes, but has 0}}
  %0 = tensor.empty() : tensor<?xf32>
  return
}

// -----

func.func @main(%c: i1, %a: f32) {
  %0 = scf.if %c -> (f32) {
    // expected-error @below {{has operands (i1), but needs (f32)}}
    scf.yield %c : i1
  } else {
    scf.yield %a : f32
  }
  return
}

// -----

func.func @main(%a: f32) {
  // expected-error @below {{does not take the types f32, f16}}
  %0 = arith.extf %a : f32 to f16
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @below {{has no combiner "mean"}}
  %0 = loom.separable "mean" [#loom.axis<dim = 0, taps = 1>] ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @below {{needs increasing axes below rank 1}}
  %0 = loom.separable "sum" [#loom.axis<dim = 1, taps = 1>] ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main(%x: tensor<4xf32>, %forwards: index) {
  // expected-error @below {{can be reversible only with fixed-point axes}}
  %0 = loom.separable reversible "sum" [#loom.axis<dim = 0, taps = 1>] ins(%x : tensor<4xf32>) tables(%forwards : index) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

%outer = torch.constant.int 1
func.func @main() -> !torch.int {
  // expected-error @below {{uses a value that is not defined before it}}
  return %outer : !torch.int
}

// -----

func.func @main(%boxes: tensor<5x4xf32>, %groups: tensor<4xi32>, %threshold: f64, %limit: index, %out: tensor<5xi1>) {
  // expected-error @below {{needs a group and an output for each box}}
  %0 = loom.suppress above %threshold limit %limit ins(%boxes, %groups : tensor<5x4xf32>, tensor<4xi32>) outs(%out : tensor<5xi1>) -> tensor<5xi1>
  return
}

// -----

func.func @main(%x: tensor<1x3x7xf32>, %at: tensor<1x2x6xi32>, %weights: tensor<1x2x6xf32>) {
  // expected-error @below {{needs a position and a weight for each tap of each point}}
  %0 = loom.spread ins(%x, %at, %weights : tensor<1x3x7xf32>, tensor<1x2x6xi32>, tensor<1x2x6xf32>) outs(%x : tensor<1x3x7xf32>) -> tensor<1x3x7xf32>
  return
}

// -----

func.func @main(%x: f32, %buffer: memref<4xf32>, %i: index) {
  // expected-error @below {{and i32 or i64}}
  loom.atomic "sum" %x, %buffer[%i] : f32, memref<4xf32>
  return
}
