//! Error feedback lowers the error of a layer's outputs, in every way of storing weights.

use nibblesmith::internal::tensor::{self, Held};
use nibblesmith_quantize::{Hessian, quantize, quantize_tensors};
use nibblesmith_schemes::{Kind, Scheme, Settings};

/// Inputs that lie near a few directions, and differ in size.
struct Layer {
    weights: Vec<f32>,
    shape: [usize; 2],
    inputs: Vec<Vec<f32>>,
}

impl Layer {
    fn new(shape @ [n, k]: [usize; 2], tokens: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bell =
            |count| Vec::from_iter((0..count).map(|_| random.f32() + random.f32() - 1.0));
        let (weights, sizes, directions) = (bell(n * k), bell(k), bell(8 * k));
        let input = |_| {
            let (mut x, shares) = (bell(k), bell(8));
            for (direction, share) in directions.chunks(k).zip(shares) {
                x.iter_mut().zip(direction).for_each(|(x, part)| *x += 3.0 * share * part);
            }
            x.iter().zip(&sizes).map(|(x, size)| x * size.exp()).collect()
        };
        Self { weights, shape, inputs: (0..tokens).map(input).collect() }
    }

    /// In full, and only its diagonal.
    fn hessians(&self) -> [Hessian; 2] {
        let k = self.shape[1];
        let mut sums = vec![0.0; k * k];
        for x in &self.inputs {
            for (row, a) in sums.chunks_mut(k).zip(x) {
                row.iter_mut().zip(x).for_each(|(sum, b)| *sum += a * b);
            }
        }
        let full = Hessian::full(sums, k).unwrap();
        let diagonal = Hessian::diagonal(full.importance().into()).unwrap();
        [full, diagonal]
    }

    /// Worked out from the inputs, and not from a Hessian.
    fn output_error(&self, decoded: &[f32]) -> f32 {
        let errors = Vec::from_iter(self.weights.iter().zip(decoded).map(|(a, b)| a - b));
        let dot = |x: &[f32], row: &[f32]| x.iter().zip(row).map(|(a, b)| a * b).sum::<f32>();
        let rows = || errors.chunks(self.shape[1]);
        self.inputs.iter().flat_map(|x| rows().map(move |row| dot(x, row).powi(2))).sum()
    }

    fn round_trip(&self, scheme: &Scheme, hessian: &Hessian) -> Vec<f32> {
        let Kind::Blocks(blocks) = &scheme.kind else { panic!("not a block scheme") };
        let bytes = quantize(scheme, &self.weights, self.shape, Some(hessian)).unwrap();
        blocks.dequantize(&bytes, self.shape).unwrap()
    }
}

fn format(name: &str) -> Scheme {
    Scheme::of_format(name).unwrap()
}

#[test]
fn it_halves_the_squared_error_of_correlated_inputs_in_each_kind_of_block_scheme() {
    let own = "#[derive(Scheme)] #[scheme(block = 16, value = d * T[q[i]] + 0.125)]
               #[table(T: [i8; 8] = [-31, -18, -10, -3, 3, 10, 18, 31])]
               #[unpack(q: [u3; 16] = |i| bits(qs, 3 * i))]
               #[repr(C)] struct Own { d: f16, qs: [u8; 6] }";
    // Plain codes, a table, offsets in super-blocks, digits, a row's header, parities, codebooks.
    let names = ["q4_0", "iq4_nl", "q4_k", "tq1_0", "iq4_ks", "iq4_kss", "iq3_xxs", "iq4_kt"];
    let layer = Layer::new([5, 256], 48);
    let hessians = layer.hessians();
    for scheme in
        names.map(format).into_iter().chain([Scheme::from_text(own, &Settings::new()).unwrap()])
    {
        let [with, without] =
            hessians.each_ref().map(|it| layer.output_error(&layer.round_trip(&scheme, it)));
        assert!(with < 0.5 * without, "{}: {with} against {without}", scheme.origin.name);
    }
}

#[test]
fn it_does_the_same_in_each_kind_of_tensor_scheme() {
    let own = |value: &str, unpack: &str, fields: &str| {
        format!(
            "#[derive(Scheme)] #[scheme(g = k / 32, value = scales[n][g] * {value})] {unpack}
             struct Own<'a> {{ #[shape(N, G)] scales: Floats<'a>, {fields} }}"
        )
    };
    let (code, codes) = ("#[unpack(q: u4 = bits(c[n], 4 * k))]", "#[shape(N, K / 2)] c: &'a [u8],");
    let choice = "#[unpack(q: u3 = bits(c[n], 3 * k), t: u1 = bits(chosen[n], g))]
                  #[table(T: [[i8; 8]; 2] = [[-7, -5, -3, -1, 1, 3, 5, 7], [-9, -5, -2, 0, 1, 3, 5, 9]])]";
    let ring = "#[unpack(state: u8 = window(rings[n / 4][k / 8], 4 * (n % 4 * 8 + k % 8 + 1)))]";
    // One table, a table for each row, one out of two for each group, and a trellis.
    for text in [
        own("(q - 8)", code, codes),
        own("lut[n][q]", code, &format!("{codes} #[shape(N, 16)] lut: Floats<'a>")),
        own(
            "T[t][q]",
            choice,
            "#[shape(N, K * 3 / 8)] c: &'a [u8], #[shape(N, G / 8)] chosen: &'a [u8]",
        ),
        own(
            "(byte_sum(state * 0x83dcd12d) - 510)",
            ring,
            "#[shape(N / 4, K / 8, 4)] rings: &'a [u32]",
        ),
    ] {
        let layer = Layer::new([68, 128], 48);
        let Kind::Tensors(tensors) = Scheme::from_text(&text, &Settings::new()).unwrap().kind
        else {
            panic!("not a tensor scheme")
        };
        let (declaration, shape) = (&tensors.declaration, layer.shape);
        let [with, without] = layer.hessians().map(|hessian| {
            let held = tensors.with_values(shape[1], |settings| {
                quantize_tensors(declaration, settings, &layer.weights, shape, &hessian).unwrap()
            });
            let values = Vec::from_iter(held.iter().map(Held::value));
            layer.output_error(&tensor::dequantize(declaration, &values, shape).unwrap())
        });
        assert!(with < 0.5 * without, "{text}: {with} against {without}");
    }
}

#[test]
fn a_row_gets_the_same_bytes_in_any_panel_and_task() {
    let layer = Layer::new([83, 64], 100);
    let [hessian, _] = layer.hessians();
    let all = layer.round_trip(&format("q4_1"), &hessian);
    let last = Layer { weights: layer.weights[82 * 64..].into(), shape: [1, 64], ..layer };
    assert_eq!(last.round_trip(&format("q4_1"), &hessian), all[82 * 64..]);
}

#[test]
fn dead_columns_and_a_singular_hessian_leave_the_weights_near_their_values() {
    // Three tokens, and more than half of the inputs never fire. Then none does.
    for live in [20, 0] {
        let mut layer = Layer::new([4, 64], 3);
        layer.inputs.iter_mut().for_each(|x| x[live..].fill(0.0));
        let decoded = layer.round_trip(&format("q4_0"), &layer.hessians()[0]);
        let errors = layer.weights.iter().zip(decoded).map(|(a, b)| (a - b).powi(2));
        assert!((errors.sum::<f32>() / 256.0).sqrt() < 0.08, "{live}");
    }
}

#[test]
fn what_is_no_hessian_of_the_matrix_is_refused() {
    let complaint = |values: Vec<f32>, k, weight| {
        let run = |it| quantize(&format("q4_0"), &[weight; 32], [1, 32], Some(&it));
        Hessian::full(values, k).and_then(run).unwrap_err().to_string()
    };
    let with = |diagonal, others| {
        Vec::from_iter((0..1024).map(|at| if at % 33 == 0 { diagonal } else { others }))
    };
    assert!(complaint(with(1.0, f32::NAN), 32, 1.0).contains("not finite"));
    assert!(complaint(with(-1.0, 0.0), 32, 1.0).contains("input 0 is -1"));
    assert!(complaint(with(1.0, -5.0), 32, 1.0).contains("positive semidefinite"));
    assert!(complaint(vec![1.0; 256], 16, 1.0).contains("16 inputs"));
    assert!(complaint(with(1.0, 0.0), 32, 1e9).contains("row 0"));
}
