// RUN: torchloom-opt %s --loom-plan-memory | FileCheck %s

func.func private @step(memref<16xf32>, memref<16xf32>)
func.func private @fill(memref<?xf32>)

// The first and the third buffer are never alive together, so two places do for three.
// CHECK-LABEL: func.func @static
// CHECK-NEXT: %[[ARENA:.*]] = memref.alloc() : memref<128xi8>
// CHECK-NEXT: arith.constant 0 : index
// CHECK-NEXT: memref.view %[[ARENA]]
// CHECK-NEXT: arith.constant 64 : index
// CHECK-NEXT: memref.view %[[ARENA]]
// CHECK-NEXT: arith.constant 0 : index
// CHECK-NEXT: memref.view %[[ARENA]]
// CHECK-NEXT: %result = memref.alloc()
func.func @static(%x: memref<16xf32>) -> memref<16xf32> {
  %first = memref.alloc() : memref<16xf32>
  %second = memref.alloc() : memref<16xf32>
  %third = memref.alloc() : memref<16xf32>
  %result = memref.alloc() : memref<16xf32>
  func.call @step(%x, %first) : (memref<16xf32>, memref<16xf32>) -> ()
  func.call @step(%first, %second) : (memref<16xf32>, memref<16xf32>) -> ()
  func.call @step(%second, %third) : (memref<16xf32>, memref<16xf32>) -> ()
  func.call @step(%third, %result) : (memref<16xf32>, memref<16xf32>) -> ()
  return %result : memref<16xf32>
}

// CHECK-LABEL: func.func @dynamic
// CHECK: func.call @fill(%buffer)
// CHECK-NEXT: memref.dealloc %buffer
func.func @dynamic(%n: index) {
  %buffer = memref.alloc(%n) : memref<?xf32>
  func.call @fill(%buffer) : (memref<?xf32>) -> ()
  return
}

// A buffer from before a loop is alive for all of it. The two within it share a place.
// CHECK-LABEL: func.func @loop
// CHECK-NEXT: %[[ARENA:.*]] = memref.alloc() : memref<128xi8>
// CHECK-NEXT: arith.constant 0 : index
// CHECK: scf.for
// CHECK-NEXT: func.call
// CHECK-NEXT: arith.constant 64 : index
// CHECK-NEXT: memref.view %[[ARENA]]
// CHECK-NEXT: func.call
// CHECK-NEXT: arith.constant 64 : index
// CHECK: func.call @fill(%inner)
// CHECK-NEXT: memref.dealloc %inner
// CHECK-NEXT: func.call @fill(%outer)
// CHECK-NEXT: }
// CHECK-NEXT: memref.dealloc %outer
func.func @loop(%x: memref<16xf32>, %n: index) {
  %before = memref.alloc() : memref<16xf32>
  %outer = memref.alloc(%n) : memref<?xf32>
  scf.for %i = %n to %n step %n {
    func.call @step(%x, %before) : (memref<16xf32>, memref<16xf32>) -> ()
    %first = memref.alloc() : memref<16xf32>
    func.call @step(%x, %first) : (memref<16xf32>, memref<16xf32>) -> ()
    %second = memref.alloc() : memref<16xf32>
    func.call @step(%x, %second) : (memref<16xf32>, memref<16xf32>) -> ()
    %inner = memref.alloc(%n) : memref<?xf32>
    func.call @fill(%inner) : (memref<?xf32>) -> ()
    func.call @fill(%outer) : (memref<?xf32>) -> ()
  }
  return
}

// Threads cannot share a place in the arena.
// CHECK-LABEL: func.func @parallel
// CHECK-NEXT: scf.parallel
// CHECK-NEXT: memref.alloc() : memref<16xf32>
func.func @parallel(%x: memref<16xf32>, %n: index) {
  scf.parallel (%i) = (%n) to (%n) step (%n) {
    %scratch = memref.alloc() : memref<16xf32>
    func.call @step(%x, %scratch) : (memref<16xf32>, memref<16xf32>) -> ()
    scf.reduce
  }
  return
}
