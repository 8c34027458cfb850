#![allow(non_camel_case_types)]

mod blocks {
    use nibblesmith::Kernel;
    use nibblesmith::formats::*;

    type Q4_0 = Iq4Nl;

    #[derive(Kernel)]
    #[kernel(weights = [Q8_0, Q4_0], backends = [wgsl])]
    struct InAList;

    #[derive(Kernel)]
    #[kernel(weights = Q4_0, op = conv, packing = wide, backends = [wgsl])]
    struct Convolution;

    // An alias of the scheme itself is harmless.
    type Q4_1 = nibblesmith::formats::Q4_1;

    #[derive(Kernel)]
    #[kernel(weights = Q4_1, backends = [wgsl])]
    struct Harmless;
}

mod renamed {
    mod names {
        pub use nibblesmith::formats::Q4_0 as Weights;
    }
    use names::*;

    type Weights = nibblesmith::formats::Iq4Nl;

    #[derive(nibblesmith::Kernel)]
    #[kernel(weights = Weights)]
    #[tiling(m = 1)]
    struct Linear;
}

mod tensors {
    use nibblesmith::formats::*;

    type MxE2m3<'a> = MxE3m2<'a>;

    #[derive(nibblesmith::Kernel)]
    #[kernel(weights = MxE2m3, backends = [wgsl])]
    struct Linear;
}

fn main() {}
