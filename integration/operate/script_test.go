//go:build linux

package operate

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/postern-project/postern/integration/lab"
)

func TestCommandLine(t *testing.T) {
	t.Parallel()
	bin := t.TempDir()
	must(t, os.Symlink(lab.Postern.Path(t), filepath.Join(bin, "postern")))
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata",
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("PATH", bin+":"+env.Getenv("PATH"))
			// The machine's own /etc/postern must play no part.
			env.Setenv("POSTERN_CONFIG", os.DevNull)
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			// "bytes FILE TEXT" writes TEXT, with Go's escapes, which an archive could not hold.
			"bytes": func(ts *testscript.TestScript, _ bool, args []string) {
				text, err := strconv.Unquote(`"` + args[1] + `"`)
				ts.Check(err)
				ts.Check(os.WriteFile(ts.MkAbs(args[0]), []byte(text), 0o600))
			},
		},
	})
}
