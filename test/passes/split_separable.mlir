// RUN: torchloom-opt %s --torch-backend-to-loom-pipeline --loom-split-separable | FileCheck %s
// RUN: sed s/128/16/g %s | torchloom-opt --torch-backend-to-loom-pipeline --loom-split-separable | FileCheck %s --check-prefix SMALL

// A second launch would cost more than the taps that it saves.
// SMALL: loom.separable "max" [#loom.axis<dim = 2, taps = 13, padding = 6>, #loom.axis<dim = 3,

module attributes {torchloom.target = "cuda"} {
  // CHECK-LABEL: @wide
  // CHECK: %[[ROWS:.*]] = loom.separable "max" [#loom.axis<dim = 2, taps = 13, padding = 6>] ins(
  // CHECK: loom.separable "max" [#loom.axis<dim = 3, taps = 13, padding = 6>] ins(%[[ROWS]] :
  func.func @wide(%x: !torch.vtensor<[1,64,128,128],f32>) -> !torch.vtensor<[1,64,128,128],f32> {
    %false = torch.constant.bool false
    %1 = torch.constant.int 1
    %6 = torch.constant.int 6
    %13 = torch.constant.int 13
    %ones = torch.prim.ListConstruct %1 : (!torch.int) -> !torch.list<int>
    %padding = torch.prim.ListConstruct %6 : (!torch.int) -> !torch.list<int>
    %kernel = torch.prim.ListConstruct %13 : (!torch.int) -> !torch.list<int>
    %y = torch.aten.max_pool2d %x, %kernel, %ones, %padding, %ones, %false : !torch.vtensor<[1,64,128,128],f32>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool -> !torch.vtensor<[1,64,128,128],f32>
    return %y : !torch.vtensor<[1,64,128,128],f32>
  }
}
