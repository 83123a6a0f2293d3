// The Lux model Chain(Dense(3 => 4, tanh), Dense(4 => 2)) on a batch of 5, called as predict(ps, x).
// It is written to the conventions of Reactant's `@code_hlo debug=true`: every shape is reversed, and each
// parameter has its Julia path.
module @reactant_predict {
  func.func @main(
      %arg0: tensor<3x4xf32> loc("arg1.layer_1.weight (path=(:args, 1, 1, 1))"),
      %arg1: tensor<4xf32> loc("arg1.layer_1.bias (path=(:args, 1, 1, 2))"),
      %arg2: tensor<4x2xf32> loc("arg1.layer_2.weight (path=(:args, 1, 2, 1))"),
      %arg3: tensor<2xf32> loc("arg1.layer_2.bias (path=(:args, 1, 2, 2))"),
      %arg4: tensor<5x3xf32> loc("arg2 (path=(:args, 2))")) -> tensor<5x2xf32> {
    %0 = stablehlo.dot_general %arg4, %arg0, contracting_dims = [1] x [0] : (tensor<5x3xf32>, tensor<3x4xf32>) -> tensor<5x4xf32>
    %1 = stablehlo.broadcast_in_dim %arg1, dims = [1] : (tensor<4xf32>) -> tensor<5x4xf32>
    %2 = stablehlo.add %0, %1 : tensor<5x4xf32>
    %3 = stablehlo.tanh %2 : tensor<5x4xf32>
    %4 = stablehlo.dot_general %3, %arg2, contracting_dims = [1] x [0] : (tensor<5x4xf32>, tensor<4x2xf32>) -> tensor<5x2xf32>
    %5 = stablehlo.broadcast_in_dim %arg3, dims = [1] : (tensor<2xf32>) -> tensor<5x2xf32>
    %6 = stablehlo.add %4, %5 : tensor<5x2xf32>
    return %6 : tensor<5x2xf32>
  }
}
