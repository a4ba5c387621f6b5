"""A disk cache notices every input of the code that fills it, or says that it cannot."""

import os
import sys
import textwrap

import pytest
from support import flat, run

from ladle import Cache, Loader

PRELUDE = """
import collections, contextvars, dataclasses, enum, functools, hashlib, itertools, logging, mmap
import os, re, sqlite3, struct, sys, threading, types, weakref
import numpy as np

def module(name, **values):
    made = types.ModuleType(name)
    vars(made).update(values)
    return made
"""

# In each, `prepare` returns the digit that stands in the place of @, by a route of its own.
ROUTES = {
    "regex": "R = re.compile('@'); prepare = lambda i: int(R.pattern)",
    "regex method": "find = re.compile('[@]').findall; prepare = lambda i: int(find('12')[0])",
    "regex in a set": "S = {re.compile('@')}; prepare = lambda i: int(min(S).pattern)",
    "mapping proxy": "M = types.MappingProxyType({0: @}); prepare = lambda i: M[0]",
    "dict view": "V = {0: @}.values(); prepare = lambda i: sum(V)",
    "memoryview": "V = memoryview(b'@'); prepare = lambda i: int(V)",
    "struct": "S = struct.Struct('@B'); prepare = lambda i: S.size",
    "hash": "H = hashlib.md5(b'@'); prepare = lambda i: 1 + (H.hexdigest()[1] == '8')",
    "weak reference": "S = {@}; R = [weakref.ref(S)]; prepare = lambda i: min(R[0]())",
    "context": "V = contextvars.ContextVar('v', default=@); prepare = lambda i: V.get()",
    "ufunc": "U = np.frompyfunc(lambda i: @, 1, 1); prepare = lambda i: U(i)",
    "mask": "A = np.ma.array([@], mask=True); prepare = lambda i: int(A.data[0])",
    "enum": "E = enum.Enum('E', {'A': @}); prepare = lambda i: E.A.value",
    "partial": "prepare = functools.partial(lambda r, i: int(r.pattern), re.compile('@'))",
    "lru_cache": "N = @; prepare = functools.lru_cache(lambda i: N)",
    "wraps a library's": "N = @; prepare = functools.wraps(re.sub)(lambda i: N)",
    "keyword default": "prepare = lambda i, *, r=re.compile('@'): int(r.pattern)",
    "comprehension": "R = re.compile('@'); prepare = lambda i: [int(R.pattern) for _ in 'a'][0]",
    "function attribute": "prepare = lambda i: prepare.n; prepare.n = @",
    "parameter names": """
        f = (lambda a, b: a) if @ == 1 else (lambda b, a: b)
        prepare = lambda i: f(a=1, b=2)
    """,
    "eval": "N = @; prepare = lambda i: eval('N + 0')",
    "module": "config = module('config', N=@); prepare = lambda i: config.N",
    "submodule": "p = module('p', c=module('p.c', N=@)); prepare = lambda i: p.c.N",
    "module by getattr": "c = module('c', N=@); prepare = lambda i: getattr(c, 'N')",
    "module as a default": "prepare = lambda i, c=module('c', N=@): c.N",
    "module with a standard name": """
        code = module('code', N=@, __file__='/project/code.py'); prepare = lambda i: code.N
    """,
    "import in the function": """
        sys.modules['late_config'] = module('late_config', N=@)
        def prepare(i):
            from late_config import N
            return N
    """,
    "environment": "os.environ['CACHE_N'] = '@'; prepare = lambda i: int(os.getenv('CACHE_N'))",
    "argv": "sys.argv = ['train', '@']; prepare = lambda i: int(sys.argv[1])",
    "made dataclass": """
        C = dataclasses.make_dataclass('C', [('n', int, @)]); prepare = lambda i: C().n
    """,
    "base class": """
        class Base: R = re.compile('@')
        class C(Base):
            n = property(lambda self: int(self.R.pattern))
        prepare = lambda i: C().n
    """,
    "metaclass": """
        class Meta(type): n = @
        class C(metaclass=Meta): pass
        prepare = lambda i: C.n
    """,
    "slots that refuse pickling": """
        class C:
            __slots__ = ['n']
            def __getstate__(self): raise TypeError
        c = C(); c.n = @; prepare = lambda i: c.n
    """,
    "left out of a pickle": """
        class C:
            def __getstate__(self): return {}
        c = C(); c.n = @; prepare = lambda i: c.n
    """,
    "subclass of a container": """
        class C(collections.defaultdict): pass
        c = C(); c.n = @; prepare = lambda i: c.n
    """,
    "path-like": """
        class C:
            def __fspath__(self): return 'nowhere'
        c = C(); c.n = @; prepare = lambda i: c.n
    """,
    "member that holds its set": """
        class C: pass
        c = C(); c.n, c.all = @, {c}; prepare = lambda i: c.n
    """,
    "deep": """
        deep = functools.reduce(lambda inner, _: (inner,), range(3000), re.compile('@'))
        prepare = lambda i: int(functools.reduce(lambda t, _: t[0], range(3000), deep).pattern)
    """,
    "huge int": "N = 10**5000 + @; prepare = lambda i: N % 10",
    "among plumbing": """
        log, lock, count = logging.getLogger('a'), threading.Lock(), itertools.count()
        import tqdm; bar = tqdm.tqdm(file=sys.stderr, leave=False)
        def prepare(i):
            with lock: log.debug(next(count)), bar.update(), sys.stderr.flush()
            return @
    """,
    "a global that only shares a name": """
        real = (_ for _ in ()); prepare = lambda i: (@).real
    """,
    "vouched for": """
        rows = (@ for _ in range(9))
        prepare = lambda i: next(rows); prepare.cache_key = lambda: @
    """,
    "vouched for by a method": """
        class C:
            def cache_key(self): return @
            def read(self, i): return next(rows)
        rows = (@ for _ in range(9)); prepare = C().read
    """,
}
HIDDEN = {
    "generator": "rows = (@ for _ in range(9)); prepare = lambda i: next(rows)",
    "sqlite3.Connection": """
        db = sqlite3.connect(':memory:'); db.execute('create table t as select @')
        prepare = lambda i: db.execute('select * from t').fetchone()[0]
    """,
    "mmap.mmap": "M = mmap.mmap(-1, 1); M[0] = @; prepare = lambda i: M[0]",
    "generator, which <lambda>": """
        held = {'rows': (@ for _ in range(9))}
        def first(): return held
        first.cache_key = lambda: 0
        prepare = lambda i: first() and next(held['rows'])
    """,
    "globals": "N = @; prepare = lambda i: globals()['N']",
    "sets that": """
        S = functools.reduce(lambda inner, _: frozenset([inner]), range(60), 0)
        prepare = lambda i: len(S) * @
    """,
}


def loader_of(code, digit, folder):
    scope = {"__name__": "program"}
    exec(PRELUDE + textwrap.dedent(code).replace("@", str(digit)), scope)
    return Loader(range(2), 2, prepare=scope["prepare"], cache=Cache("1MB", folder))


@pytest.fixture(autouse=True)
def _restore_settings(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setenv("CACHE_N", "")
    monkeypatch.setitem(sys.modules, "late_config", None)


@pytest.mark.parametrize("route", ROUTES)
def test_a_changed_input_starts_afresh_and_an_unchanged_one_is_served(route, tmp_path):
    for digit, hits in [(1, 0), (2, 0), (1, 2)]:
        loader = loader_of(ROUTES[route], digit, tmp_path)
        assert (flat(loader), loader.stats.cache_hits) == ([digit] * 2, hits)


@pytest.mark.parametrize("what", HIDDEN)
def test_what_cannot_be_fingerprinted_is_cached_for_one_loader_only(what, tmp_path):
    for digit in (1, 2):
        loader = loader_of(HIDDEN[what], digit, tmp_path)
        with pytest.warns(UserWarning, match=f"cannot fingerprint .*{what}.* cache_key"):
            assert flat(loader) + flat(loader) == [digit] * 4
        assert loader.stats.cache_hits == 2 and not os.listdir(tmp_path)


def test_a_connection_counts_by_its_file(tmp_path):
    code = f"""
        db = sqlite3.connect({str(tmp_path / "rows.db")!r})
        db.execute('create table if not exists t as select 1 as n')
        if @ == 2: db.execute('update t set n = 2'), db.execute('create table u(x)'), db.commit()
        prepare = lambda i: db.execute('select n from t').fetchone()[0]
    """
    for digit, hits in [(1, 0), (1, 2), (2, 0)]:
        loader = loader_of(code, digit, tmp_path / "cache")
        assert (flat(loader), loader.stats.cache_hits) == ([digit] * 2, hits)


def test_a_key_is_the_same_in_every_process(tmp_path):
    (tmp_path / "late.py").write_text("import re\nWORD = re.compile('a')\n")
    program = """
        import re, sys, types, ladle
        if sys.argv[1] == "2":
            __import__("late")

        class Words(set): pass
        words, patterns = Words("abcdefgh"), {re.compile(letter) for letter in "abcdefgh"}
        view = types.MappingProxyType({"words": frozenset(words), "object": object()})

        def prepare(index):
            import late
            return len(words) + len(patterns) + len(view) + len(late.WORD.pattern)

        loader = ladle.Loader(range(2), 2, prepare=prepare, cache=ladle.Cache("1MB", "cache"))
        print(*list(loader), loader.stats.cache_hits)
    """
    printed = [run(tmp_path, program, seed, PYTHONHASHSEED=seed) for seed in "12"]
    assert printed == ["[19 19] 0", "[19 19] 2"]
