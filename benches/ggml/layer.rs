//! The products that are timed: the matrices of one layer of a model, at several batch sizes.

pub const BATCHES: [usize; 9] = [1, 2, 3, 4, 6, 8, 16, 64, PROMPT];
pub const PROMPT: usize = 512;
/// From this many rows on, arithmetic is the limit, and a layer's largest matrices would only make the run longer.
pub const MANY_ROWS: usize = 64;
const MOST_WEIGHTS_FOR_MANY_ROWS: usize = 4096 * 4096;
pub const MAX_K: usize = 14336;

#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub n: usize,
    pub k: usize,
    /// The matrices of a layer that have it.
    pub count: usize,
}

pub struct Model {
    pub name: &'static str,
    /// The smallest is last, since it also serves to warm up.
    pub shapes: [Shape; 4],
}

pub const MODELS: [Model; 2] =
    [Model::new("Llama-3-8B", 4096, 1024, MAX_K), Model::new("SmolLM2-135M", 576, 192, 1536)];

impl Model {
    /// Gate and up; down; Q and O; K and V.
    const fn new(name: &'static str, hidden: usize, keys: usize, inner: usize) -> Self {
        let shapes = [
            Shape { n: inner, k: hidden, count: 2 },
            Shape { n: hidden, k: inner, count: 1 },
            Shape { n: hidden, k: hidden, count: 2 },
            Shape { n: keys, k: hidden, count: 2 },
        ];
        Self { name, shapes }
    }

    /// The shapes that are timed with `m` rows. Their rows are whole blocks.
    pub fn shapes_for(&self, block: usize, m: usize) -> Vec<Shape> {
        let is_quick =
            |shape: Shape| m < MANY_ROWS || shape.weights() <= MOST_WEIGHTS_FOR_MANY_ROWS;
        let is_timed = |shape: &Shape| shape.k.is_multiple_of(block) && is_quick(*shape);
        self.shapes.into_iter().filter(is_timed).collect()
    }
}

impl Shape {
    pub fn weights(self) -> usize {
        self.n * self.k
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}x{}", self.n, self.k)
    }
}
