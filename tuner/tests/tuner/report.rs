//! `nibblesmith report`.

use std::collections::BTreeMap;
use std::fs;

use crate::history::{self, DEFAULT, SEARCH, Search, WIDE, WIDEST, file, literal};
use crate::sandbox::{DATABASE, QUICK, Sandbox};

const GPU: Search = Search {
    id: "on-gpu",
    days_ago: 2,
    backend: "cuda",
    device: "Gamma 100",
    times: &[("cuda-bf16_mma_m16_p2_w4_s4_k2", 5.0), ("cuda-bf16_mma_m16_p2_w8_s4_k2", 4.0)],
    ..SEARCH
};

struct Report {
    page: String,
    /// The text of each plot, with `|` around every piece.
    plots: BTreeMap<String, String>,
}

/// Every plot must be well-formed, and hold only shapes with finite coordinates.
fn report(sandbox: &Sandbox, flags: &str) -> Report {
    let files = sandbox.run(&format!("report --out out --json{flags}")).json();
    let page = sandbox.read("out/index.html");
    let plot = |line: &serde_json::Value| {
        let name = line["file"].as_str().unwrap().replace('\\', "/");
        let svg = sandbox.read(&name);
        assert!(page.contains(&svg) && !svg.contains("NaN") && !svg.contains("inf"), "{name}");
        let document = roxmltree::Document::parse(&svg).unwrap();
        let shapes = ["svg", "rect", "line", "polyline", "polygon", "circle", "text", "title"];
        for element in document.descendants().filter(|node| node.is_element()) {
            assert!(shapes.contains(&element.tag_name().name()), "{element:?}");
            assert!(element.attributes().all(|attribute| !attribute.name().starts_with("on")));
        }
        let texts =
            document.descendants().filter(|node| node.is_text()).filter_map(|node| node.text());
        let texts = Vec::from_iter(texts.map(str::trim).filter(|text| !text.is_empty()));
        (name.strip_prefix("out/").unwrap().into(), format!("|{}|", texts.join("|")))
    };
    Report { plots: files[1..].iter().map(plot).collect(), page }
}

#[track_caller]
fn has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in: {text}");
    }
}

#[test]
fn a_real_run_gives_every_plot_and_the_page_needs_no_other_file() {
    let sandbox = Sandbox::without_rustc();
    let flags = format!("--scheme q4_0 --shape 1x32x64 --shape 8x32x64 {QUICK}");
    sandbox.run(&format!("tune {flags}")).succeeds();
    let resources =
        || sandbox.sql("SELECT DISTINCT resource FROM ceilings WHERE giga_per_s > 0 ORDER BY 1");
    let has_peaks = nibblesmith::internal::missing_features("avx2".parse().unwrap()).is_empty();
    let peaks: &[&str] = if has_peaks { &["f32", "i8"] } else { &[] };
    assert_eq!(resources(), peaks);
    sandbox.run(&format!("bench {}", flags.replace("-mib 0", "-mib 1"))).succeeds();
    assert_eq!(resources(), [peaks, &["read"]].concat());

    let before = fs::read(sandbox.path(DATABASE)).unwrap();
    let Report { page, plots } = report(&sandbox, "");
    for name in ["throughput", "roofline", "default-vs-tuned", "tiles", "progress", "comparison"] {
        assert!(plots.keys().any(|file| file.ends_with(&format!("{name}.svg"))), "{name}");
    }
    has(&page, &["For 2 of the 2 points, under 64 MiB of weights rotated"]);
    assert!(
        ["src=", "url(", "<link", "<script", "href=\"h"].iter().all(|link| !page.contains(link))
    );
    assert!(fs::read(sandbox.path(DATABASE)).unwrap() == before);
}

#[test]
fn the_figures_follow_from_the_times() {
    let sandbox = history::with(&[
        Search { times: &[(DEFAULT, 100.0), (WIDE, 50.0), (WIDEST, 125.0)], ..SEARCH },
        Search { id: "batch", m: 8, times: &[(DEFAULT, 200.0), (WIDE, 250.0)], ..SEARCH },
        Search { id: "replaced", days_ago: 9, times: &[(DEFAULT, 1.0)], ..SEARCH },
        Search { id: "outdated", generator: 0, times: &[(DEFAULT, 1.0)], ..SEARCH },
    ]);
    sandbox.sql(
        "INSERT INTO ceilings VALUES ('first', 'avx2', 1, 'read', 16), ('batch', 'avx2', 1, 'read', 20),
             ('first', 'avx2', 2, 'read', 30), ('first', 'avx2', 1, 'i8', 400), ('first', 'avx2', 1, 'f32', 90)",
    );
    let peer =
        |fields| format!(r#"{{"peer":"ggml","format":"Q4K","n":1000,"k":1000,{fields}}}"#) + "\n";
    let lines = [
        r#""m":1,"median_us":150"#,
        r#""m":8,"median_us":100,"ours_us":300"#,
        r#""m":1,"threads":2,"median_us":9"#,
    ];
    sandbox.write("peer.jsonl", lines.map(peer).concat());
    sandbox.run("db import peer.jsonl --device alpha").succeeds();

    let Report { page, plots } = report(&sandbox, "");
    let plot = |name: &str| &plots[&format!("cpu-alpha-9/{name}.svg")];
    has(
        plot("throughput"),
        &["|throughput (GFLOP/s)|", "50.0 µs, 40.0 GFLOP/s", "200 µs, 80.0 GFLOP/s"],
    );
    has(
        plot("roofline"),
        &["(FLOP/byte)|", "|read bandwidth: 20.0 GB/s|", "|i8 peak: 400 GFLOP/s|"],
    );
    assert!(!plot("roofline").contains("f32"));
    has(plot("default-vs-tuned"), &["|1x1000x1000|2.00×|20.0|40.0|8x1000x1000|1.00×|80.0|80.0|"]);
    has(plot("against-ggml"), &["|1x1000x1000|3.00×|13.3|40.0|8x1000x1000|0.33×|160|53.3|"]);
    for kind in ["tiles", "progress"] {
        let plot = plot(&format!("searches/q4_k-i8-1x1000x1000-avx2-1-thread-{kind}"));
        has(plot, &[&format!("|{WIDE}: 2.00×|"), &format!("|{WIDEST}: 0.80×|")]);
    }
    // 500 kB in 50 µs are 10 GB/s.
    has(&page, &[">80.0 GFLOP", ">50%<", ">1.41×<", "in 1 of 2 problems", "no time for 1 more"]);
    assert!(!page.contains("the slope is too low"));
    sandbox.sql("UPDATE ceilings SET giga_per_s = 5 WHERE resource = 'read'");
    let page = report(&sandbox, "").page;
    assert!(page.contains("the slope is too low") && !page.contains("Bandwidth at M = 1"));
}

#[test]
fn a_busy_result_is_marked_and_left_out_of_the_gain() {
    let times = &[(DEFAULT, 810.0), (WIDE, 100.0)];
    let busy = Search { id: "busy", m: 8, times, busy_percent: Some(80.0), ..SEARCH };
    let Report { page, plots } = report(&history::with(&[SEARCH, busy]), "");
    has(&plots["cpu-alpha-9/default-vs-tuned.svg"], &["|1.25×|", "|8.10×*|"]);
    has(&plots["cpu-alpha-9/throughput.svg"], &["|* timed on a busy machine|", "|*|"]);
    has(&page, &[">8.10×*<", "over 1 problem, and 1.25× at most", "Results marked *"]);
    assert!(!report(&history::with(&[SEARCH]), "").page.contains("busy"));
}

#[test]
fn hundreds_of_problems_give_short_plots_and_few_files() {
    let names = Vec::from_iter((0..255).map(|at| (format!("s{:02}", at / 5), format!("run{at}"))));
    let searches = Vec::from_iter(names.iter().enumerate().map(|(at, (scheme, id))| Search {
        id,
        scheme,
        m: 1 << (at % 5),
        ..SEARCH
    }));
    let sandbox = history::with(&searches);
    let Report { page, plots } = report(&sandbox, "");
    assert_eq!(plots.len(), 2 + 2 * 12);
    for name in ["throughput", "default-vs-tuned"] {
        let name = format!("cpu-alpha-9/{name}.svg");
        let svg = sandbox.read(&format!("out/{name}"));
        let document = roxmltree::Document::parse(&svg).unwrap();
        assert!(
            document.root_element().attribute("height").unwrap().parse::<u32>().unwrap() < 1200
        );
        assert_eq!(plots[&name].matches(WIDE).count(), 255);
    }
    assert_eq!(page.matches("5 of 5 problems gained").count(), 51);
    let one = report(&sandbox, " --scheme s50").plots;
    assert_eq!(one.keys().filter(|file| file.contains("searches/s50-")).count(), 10);
    sandbox.run("report --scheme s50x").fails(2, "did you mean `s50`?");
}

#[test]
fn devices_and_runs_are_compared_and_software_is_never_shown() {
    let times = &[("wgsl-f32_tile_m4", 777.0), ("wgsl-f32_tile_m8", 777.0)];
    let software = Search {
        id: "soft",
        days_ago: 1,
        backend: "wgsl",
        device: "llvmpipe",
        software: true,
        times,
        ..SEARCH
    };
    let later = Search { id: "later", days_ago: 3, times: &[(DEFAULT, 40.0)], ..SEARCH };
    let sandbox =
        history::with(&[SEARCH, later, GPU, software, Search { id: "apart", m: 2, ..GPU }]);
    let compared = |flags| report(&sandbox, flags).plots.remove("comparison.svg").unwrap();
    has(&compared(""), &["|A: Alpha 9 (cpu, design-1). B: Gamma 100", "|10.00×|50.0|500|"]);
    has(&compared(" --compare gamma alpha"), &["|0.10×|500|50.0|"]);
    has(&compared(" --device alpha"), &["|A: tune first", "|2.00×|25.0|50.0|"]);
    has(&compared(" --compare later first"), &["|0.50×|50.0|25.0|"]);
    sandbox.run("report --compare first apart").fails(2, "no problem in common");
    sandbox.run("report --compare alpha llvmpipe").fails(2, "is no GPU");
    sandbox.run("report --compare alpha gama").fails(2, "did you mean `Gamma`?");

    let Report { page, plots } = report(&sandbox, "");
    has(&page, &["This adapter runs in software"]);
    assert!(!page.contains("777 µs") && plots.values().all(|plot| !plot.contains("llvmpipe")));
    assert!(!plots["cuda-gamma-100/throughput.svg"].contains("thread"));
}

#[test]
fn a_comparison_passes_over_an_unrelated_run_and_warns_of_cached_weights() {
    let sandbox = history::with(&[
        SEARCH,
        Search { id: "later", days_ago: 2, ..SEARCH },
        Search { id: "unrelated", days_ago: 1, m: 7, ..SEARCH },
    ]);
    let (warning, before) = ("only one side", report(&sandbox, ""));
    has(&before.plots["comparison.svg"], &["|A: tune first", "B: tune later"]);
    assert!(!before.page.contains(warning));
    sandbox.sql("UPDATE cases SET copies = 1 WHERE id = 'later'");
    has(&report(&sandbox, "").page, &[warning]);
}

#[test]
fn an_empty_partial_or_absurd_database_gives_a_page() {
    let empty = Sandbox::without_rustc();
    empty.run("report").fails(1, "there is no such file");
    empty.write(DATABASE, "");
    has(&report(&empty, "").page, &["There is nothing to draw yet"]);

    let killed = history::with(&[Search { finished: false, ..SEARCH }]);
    killed.sql(&format!(
        "INSERT INTO failures (id, run_id, fingerprint, variant, source_hash, compiler, kind, detail)
         SELECT id, id, fingerprint, '{WIDEST}', '', '', 'crash', 'signal 11' FROM cases"
    ));
    let Report { page, plots } = report(&killed, "");
    has(&page, &["No timing has finished", "did not finish", "signal 11"]);
    has(&plots.into_values().collect::<String>(), &[&format!("|{WIDEST}: failed|"), "1.25×"]);

    let absurd = history::with(&[
        SEARCH,
        Search { id: "zero", m: 2, ..SEARCH },
        Search { id: "endless", m: 3, ..SEARCH },
        Search { id: "huge", m: 1 << 62, times: &[(DEFAULT, 1e11), (WIDE, 1e-5)], ..SEARCH },
        Search { id: "none", m: 0, ..SEARCH },
    ]);
    absurd.sql(
        "UPDATE winners SET median_us = 0 WHERE case_id = 'zero';
         UPDATE winners SET default_us = 9e999 WHERE case_id = 'endless';
         UPDATE measurements SET relative = -1 WHERE case_id = 'zero';
         INSERT INTO ceilings VALUES ('first', 'avx2', 1, 'read', 0), ('first', 'avx2', 1, 'i8', 1)",
    );
    has(&report(&absurd, "").plots["cpu-alpha-9/default-vs-tuned.svg"], &["|1.25×|"]);
}

#[test]
fn merged_databases_give_one_page_in_either_order() {
    let sources = [
        history::with(&[SEARCH]),
        history::with(&[GPU, Search { id: "later", days_ago: 1, ..SEARCH }]),
    ];
    let [a, b] = sources.each_ref().map(file);
    let pages = [format!("{a} {b}"), format!("{b} {a}")].map(|sources| {
        let sandbox = Sandbox::without_rustc();
        sandbox.run(&format!("db merge {sources}")).succeeds();
        report(&sandbox, "").page
    });
    assert!(pages[0] == pages[1]);
}

#[test]
fn names_stay_text_and_files_stay_in_the_folder() {
    let name = "../../\"' onload=\"x\"></title></svg><marquee>&amp;\u{1}é{{ 1 }}";
    let long = name.repeat(40);
    let variants = [format!("avx2_{name}_a"), format!("avx2_{name}_b")];
    let times = &[(&*variants[0], 100.0), (&*variants[1], 90.0)];
    let search = Search { scheme: name, device: name, times, ..SEARCH };
    let sandbox = history::with(&[search, Search { id: "twin", device: &long, ..search }]);
    let text = literal(name);
    sandbox.sql(&format!(
        "UPDATE cases SET kernel = {text}; UPDATE runs SET release = {text}, microarchitecture = {text};
         INSERT INTO ceilings VALUES ('first', 'avx2', 1, 'read', 9);
         INSERT INTO peers VALUES ('p', 'first', {text}, {text}, {text}, {text}, 1, 1, 1, 1, 2, 1);
         INSERT INTO failures (id, run_id, fingerprint, variant, source_hash, compiler, kind, detail)
         SELECT id, id, fingerprint, {text}, '', '', {text}, {text} FROM cases"
    ));
    let Report { page, plots } = report(&sandbox, "");
    assert!(["<marquee", "onload=\"x\">", "\u{1}"].iter().all(|markup| !page.contains(markup)));
    has(&page, &["<pre>../../&quot;", "&lt;marquee&gt;&amp;amp;"]);
    assert_eq!(plots.len(), 11);
    for (file, plot) in plots {
        assert!(!file.contains("..") && file.len() < 200, "{file}");
        has(&plot, &["</title></svg><marquee>&amp;\u{fffd}é"]);
    }
}
