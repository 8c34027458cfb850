use nibblesmith::Epilogue;

#[derive(Epilogue)]
struct NoFormula;

#[derive(Epilogue)]
#[epilogue(acc, relu)]
struct List;

#[derive(Epilogue)]
#[epilogue(acc + 1)]
#[epilogue(relu(acc))]
struct TwoFormulas;

#[derive(Epilogue)]
#[epilogue(acc)]
enum NotAStruct {}

#[derive(Epilogue)]
#[epilogue(acc)]
struct Unnamed(f32);

#[derive(Epilogue)]
#[epilogue(acc * scale + codes[m][n] + bias[n])]
struct Fields<'a> {
    codes: &'a [u8],
    bias: Vec<f32>,
    n: f32,
    #[epilogue(optional)]
    scale: f32,
}

fn main() {}
