//go:build linux

package lab

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// A Need is something that must be downloaded or built before the sandbox
// shuts the network out. Declare it in a package variable and pass it to [Main].
type Need struct {
	name    string
	prepare func(scratch string) (string, error)
	// optional means that a machine may lack the means to get it, so its tests skip.
	optional bool
}

// Postern is the program under test. [Main] always obtains it.
var Postern = NewNeed("postern", func(scratch string) (string, error) {
	if path := os.Getenv("LAB_POSTERN"); path != "" {
		return filepath.Abs(path)
	}
	return buildGo(scratch, ".", "./cmd/postern")
})

// PosternAgent is the small program that only holds tunnels.
var PosternAgent = NewNeed("postern-agent", func(scratch string) (string, error) {
	return buildGo(scratch, ".", "./cmd/postern-agent", "tunnelonly")
})

// NewNeed declares a need. prepare runs outside the sandbox, and is given a
// directory that lasts as long as the sandbox. [Need.Path] returns its result.
func NewNeed(name string, prepare func(scratch string) (string, error)) *Need {
	return &Need{name: name, prepare: prepare}
}

// GoProgram needs a static build of pkg, in the module at moduleDir of the checkout ("." for Postern's own).
func GoProgram(moduleDir, pkg string) *Need {
	return NewNeed(moduleDir+" "+pkg, func(scratch string) (string, error) { return buildGo(scratch, moduleDir, pkg) })
}

// Conda needs one program of a conda-forge package, such as "etcd=3.4".
func Conda(spec, program string) *Need {
	need := NewNeed(program+" from "+spec, func(string) (string, error) { return fetchConda(spec, program) })
	need.optional = true
	return need
}

// Path returns what was obtained.
func (n *Need) Path(t T) string {
	t.Helper()
	path, err := n.outcome()
	if err != nil && n.optional && !errors.Is(err, errNotDeclared) {
		Skip(t, fmt.Sprintf("cannot get %s: %v", n.name, err))
	}
	must(t, "cannot get "+n.name, err)
	return path
}

// Err says why the need could not be obtained, or is nil.
func (n *Need) Err() error {
	_, err := n.outcome()
	return err
}

var errNotDeclared = errors.New("it was not passed to lab.Main in TestMain")

func (n *Need) outcome() (string, error) {
	switch outcome, detail, _ := strings.Cut(os.Getenv(n.variable()), ":"); outcome {
	case "ok":
		return detail, nil
	case "failed":
		return "", errors.New(detail)
	default:
		return "", errNotDeclared
	}
}

// obtain returns the environment entry that carries the outcome into the sandbox.
func (n *Need) obtain(scratch string) string {
	path, err := n.prepare(scratch)
	if err != nil {
		return n.variable() + "=failed:" + lastLines(err.Error(), 30)
	}
	return n.variable() + "=ok:" + path
}

func (n *Need) variable() string { return "LAB_NEED_" + digest(n.name) }

func digest(s string) string { return fmt.Sprintf("%X", sha256.Sum256([]byte(s)))[:12] }

// Checkout returns the root of the source tree that holds the working directory.
func Checkout() string { return checkout() }

var checkout = sync.OnceValue(func() string {
	start, _ := filepath.Abs(".") // on failure the first use of the path says what is missing
	for dir := start; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "cmd", "postern")); err == nil {
			return dir
		}
	}
	return start
})

// directory returns the directory that a variable names, relative to the checkout.
func directory(variable, fallback string) string {
	dir := cmp.Or(os.Getenv(variable), fallback)
	if filepath.IsAbs(dir) {
		return dir
	}
	return filepath.Join(Checkout(), dir)
}

func cacheDir() string { return directory("LAB_CACHE", ".cache") }

// KubeProgram returns the path of a Kubernetes program, such as kubectl.
func KubeProgram(t T, name string) string {
	t.Helper()
	path := filepath.Join(kubeBinDir(), name)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v; run `make kube`, or set KUBE_BIN_DIR", err)
	}
	return path
}

func kubeBinDir() string { return directory("KUBE_BIN_DIR", "bin") }

// Cached returns a directory of the cache, which fill has filled now or in an earlier run.
func Cached(name string, fill func(dir string) error) (string, error) {
	dir := filepath.Join(cacheDir(), name)
	return dir, locked(dir, func() error {
		done := filepath.Join(dir, ".complete")
		if _, err := os.Stat(done); err == nil {
			return nil
		}
		fmt.Fprintf(os.Stderr, "lab: preparing %s (once)\n", dir)
		if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o755)); err != nil {
			return err
		}
		if err := fill(dir); err != nil {
			return err
		}
		return os.WriteFile(done, nil, 0o644)
	})
}

// locked keeps test packages that run side by side from working on one path at once.
func locked(path string, work func() error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	lock, err := os.Create(path + ".lock")
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	return work()
}

// buildGo links in the cache, where go leaves an up-to-date program alone, and
// returns a copy that a later build cannot change under a running test.
func buildGo(scratch, moduleDir, pkg string, tags ...string) (string, error) {
	moduleDir = filepath.Join(Checkout(), moduleDir)
	name := filepath.Join(digest(moduleDir+" "+pkg), filepath.Base(filepath.Join(moduleDir, pkg)))
	built, kept := filepath.Join(cacheDir(), "programs", name), filepath.Join(scratch, name)
	return kept, locked(built, func() error {
		build := exec.Command("go", "build", "-ldflags=-s -w", "-tags="+strings.Join(tags, ","), "-o", built, pkg)
		build.Dir, build.Env = moduleDir, append(os.Environ(), "CGO_ENABLED=0")
		if err := runTool(build); err != nil {
			return err
		}
		return linkOrCopy(built, kept)
	})
}

func fetchConda(spec, program string) (string, error) {
	dir, err := Cached("conda-"+strings.ReplaceAll(spec, "=", "-"), func(dir string) error {
		return runTool(exec.Command("micromamba", "create", "--yes", "--quiet", "--prefix", filepath.Join(dir, "env"), "--channel", "conda-forge", spec))
	})
	return filepath.Join(dir, "env", "bin", program), err
}

func runTool(cmd *exec.Cmd) error {
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, out)
	}
	return nil
}

func linkOrCopy(from, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o755); err != nil {
		return err
	}
	if os.Link(from, to) == nil {
		return nil
	}
	return runTool(exec.Command("cp", "-p", from, to))
}
