use nibblesmith::Epilogue;

#[derive(Epilogue)]
#[epilogue(softplus(acc + bais[n]) + clamp(acc, 6) + relu(acc, bias[n]))]
struct Names<'a> {
    bias: &'a [f32],
}

#[derive(Epilogue)]
#[epilogue(acc[n] + y[n] + scale[n] + bias + skip[n][m] + m)]
struct Indices<'a> {
    scale: f32,
    bias: &'a [f32],
    skip: &'a [f32],
}

#[derive(Epilogue)]
#[epilogue(acc * v[m] + v[n])]
struct TwoShapes<'a> {
    v: &'a [f32],
}

#[derive(Epilogue)]
#[epilogue(acc.max(0.0) + acc % 2 + 1e39 + 1f64)]
struct Syntax;

#[derive(Epilogue)]
#[epilogue(min(acc, limit) + a * b)]
struct Optional {
    limit: Option<f32>,
    a: Option<f32>,
    b: Option<f32>,
}

#[derive(Epilogue)]
#[epilogue(acc + beta * skip[m][n])]
struct Stranded<'a> {
    beta: f32,
    skip: Option<&'a [f32]>,
}

#[derive(Epilogue)]
#[epilogue(relu(y[m][n]))]
struct Ignored<'a> {
    bias: &'a [f32],
}

// A refused struct is still an epilogue, so its uses add no errors.
fn main() {
    let _: &dyn Epilogue = &Syntax;
}
