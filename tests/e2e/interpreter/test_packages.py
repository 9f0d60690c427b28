"""The packages and programs in the interpreter's template, apart from its own service."""

import json

import pytest

from tests.support.guest import sh
from tests.support.waiting import eventually

# The modules of E2B's requirements.txt, and then of the packages that those bring with them.
MODULES = """
    jupyter_server ipykernel IPython orjson pandas matplotlib PIL e2b_charts aiohttp bs4 bokeh gensim
    imageio joblib librosa nltk numpy numba cv2 openpyxl plotly kaleido pytest docx pytz requests
    skimage sklearn scipy seaborn soundfile spacy textblob tornado urllib3 xarray xlrd sympy bash_kernel

    aiohappyeyeballs aiosignal annotated_types anyio argon2 arrow asttokens attrs audioread blis
    catalogue certifi cffi charset_normalizer choreographer click cloudpathlib comm confection contourpy
    cycler cymem debugpy decorator defusedxml et_xmlfile executing fastjsonschema fontTools fqdn
    frozenlist h11 idna iniconfig isoduration jedi jinja2 jsonpointer jsonschema jupyter_client
    jupyter_core jupyter_events kiwisolver lark lazy_loader llvmlite lxml markdown_it markupsafe
    matplotlib_inline mistune mpmath msgpack multidict murmurhash narwhals nbclient nbconvert nbformat
    nest_asyncio networkx packaging pandocfilters parso pexpect platformdirs pluggy pooch preshed
    prometheus_client prompt_toolkit propcache psutil ptyprocess pure_eval pycparser pydantic pygments
    pyparsing dateutil pythonjsonlogger yaml zmq referencing regex rich send2trash setuptools
    shellingham simplejson six smart_open soupsieve soxr srsly stack_data terminado thinc threadpoolctl
    tifffile tqdm traitlets typer typing_extensions tzdata wasabi wcwidth weasel webcolors websocket
    wrapt xyzservices yarl
"""
JAVASCRIPT = {
    "require('fs').writeFileSync('a.jsx', `\nimport React from 'react';\nawait import('x')`)\n"
    "JSON.stringify(require('fs').readFileSync('a.jsx', 'utf8'))": json.dumps(
        "\nimport React from 'react';\nawait import('x')"
    ),
    "import os from 'os'; import * as paths from 'node:path'; os.EOL.length + paths.sep": "1/",
    "import { /* the } first */ sep, // and\n delimiter as d } from 'path'\nsep + d": "/:",
    "const early = later; import { sep as later } from 'path'; early": "/",
    "const os = require('os'); os.EOL.length": "1",
    "import os from 'os'; typeof os.cpus": "function",
    "import data from './data.json'; import { made } from './common'; data.n + made": "3",
    "import late, { n } from './modern.mjs'; late + n": "7",
    "export const a = 1; export function b() { return 2 }; export { a as c }; export default (a)\nb()": "2",
    "export * from 'path'; export default class Kept {}; Kept.name + a": "Kept1",
    "import('path').then((module) => module.sep + import.meta.dirname)": "//home/user",
    "/import x from 'y'/.source // import z from 'none'": "import x from 'y'",
}


def results(sandbox, code, **options):
    execution = sandbox.run_code(code, timeout=900, **options)
    assert execution.error is None, (code, execution.error)
    return execution.results


@pytest.mark.soak
def test_every_package_of_e2bs_imports_and_the_common_ones_work(sandbox):
    results(sandbox, f"for name in {MODULES.split()}: __import__(name)")
    plotted = results(sandbox, "import plotly.express as px; px.line(x=[1, 2], y=[1, 2]).show()")
    assert "application/vnd.plotly.v1+json" in plotted[-1].extra
    (styled,) = results(sandbox, "import pandas; pandas.DataFrame([1, 2]).style.highlight_max()")
    assert "background-color: yellow" in styled.html
    uses = """
        import cv2, nltk, numpy, spacy
        encoded = cv2.imencode(".png", numpy.full((2, 3), 7, "uint8"))[1]
        [
            cv2.imdecode(encoded, cv2.IMREAD_COLOR).shape,
            nltk.PorterStemmer().stem("running"),
            [token.text for token in spacy.blank("en")("It's here.")],
        ]
    """
    assert results(sandbox, uses)[0].json == [[2, 3, 3], "run", ["It", "'s", "here", "."]]
    assert sh(sandbox, "find /usr/local/lib ! -type l ! -writable | head -3") == ""


def test_javascript_cells_are_parsed(sandbox):
    sandbox.files.write("data.json", '{"n": 1}')
    sandbox.files.write("common.js", "module.exports = Object.fromEntries([['ma' + 'de', 2]])")
    sandbox.files.write("modern.mjs", "export const n = await 3; export default 4")
    for code, text in JAVASCRIPT.items():
        assert results(sandbox, code, language="js")[0].text == text, code
    typed = "import type { A } from 'none'; import { sep as s } from 'path'; const t: string = `\nimport 'x';${s}`; t"
    assert results(sandbox, typed, language="ts")[0].text == "\nimport 'x';/"
    error = sandbox.run_code("import os from 'os';\nlet let", language="js").error
    assert error.name == "SyntaxError" and "(2:" in error.value


def test_jupyter_serves_those_with_the_token_and_systemd_restarts_it(server, sandbox):
    def pid():
        return sh(sandbox, "pgrep -f 'jupyter[- ]serve[r]'; :")

    host, token = f"8888-{sandbox.sandbox_id}", {"X-Access-Token": server.token(sandbox)}
    assert server.request("POST", "/api/kernels", host=host, headers={}).status_code == 401
    specs = server.request("GET", "/api/kernelspecs", host=host, headers=token).json()
    assert set(specs["kernelspecs"]) >= {"python3", "bash", "javascript", "java", "r"}
    assert sh(sandbox, "curl -s localhost:8888/api/kernels") == "[]"

    first = pid()
    sh(sandbox, f"kill -9 {first}", user="root")
    eventually(lambda: pid() not in ("", first), 120)
    sh(sandbox, "sudo systemctl start jupyter && sudo /root/.jupyter/start-up.sh")
    assert results(sandbox, "1")[0].text == "1"
