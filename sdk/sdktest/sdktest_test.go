package sdktest_test

import (
	"testing"

	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/sdktest"
)

// recorder notes a failure and lets the test go on.
type recorder struct {
	testing.TB
	failed bool
}

func (r *recorder) Errorf(string, ...any) { r.failed = true }
func (r *recorder) Fatalf(string, ...any) { r.failed = true }

func init() {
	sdk.Register(func(r *sdk.Request) sdk.Decision { return sdk.Tunnel(r.Node.Name, "site "+r.Node.Labels.Get("site")) })
}

func TestHelpersFailExactlyOnAMismatch(t *testing.T) {
	request := sdktest.ToKubelet("edge", map[string]string{"site": "lab"})
	for name, c := range map[string]struct {
		run  func(testing.TB)
		fail bool
	}{
		"the answer":          {func(t testing.TB) { sdktest.Load(t, "").Expect(request, sdk.Tunnel("edge", "lab")) }, false},
		"another node":        {func(t testing.TB) { sdktest.Load(t, "").Expect(request, sdk.Tunnel("core", "")) }, true},
		"another reason":      {func(t testing.TB) { sdktest.Load(t, "").Expect(request, sdk.Tunnel("edge", "plant")) }, true},
		"refused settings":    {func(t testing.TB) { sdktest.Load(t, `{"a":1}`) }, true},
		"an expected refusal": {func(t testing.TB) { sdktest.Refuses(t, `{"a":1}`, "no settings") }, false},
		"another refusal":     {func(t testing.TB) { sdktest.Refuses(t, `{"a":1}`, "unknown") }, true},
		"no refusal":          {func(t testing.TB) { sdktest.Refuses(t, "", "") }, true},
	} {
		r := &recorder{TB: t}
		if c.run(r); r.failed != c.fail {
			t.Errorf("%s: failed is %t", name, r.failed)
		}
	}
}
