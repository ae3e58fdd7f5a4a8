package pki

import (
	"crypto/tls"
	"crypto/x509"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"k8s.io/client-go/util/keyutil"

	"github.com/postern-project/postern/host/token"
)

// rotated returns a new cluster's Bundle, and each step of two rotations.
func rotated() []Bundle {
	steps := []Bundle{must(NewBundle())}
	for range 2 {
		trusting := must(steps[len(steps)-1].Begin(nil))
		reissuing := must(trusting.Advance())
		steps = append(steps, trusting, reissuing, must(reissuing.Advance()))
	}
	return steps
}

func TestStepsAcceptTheirNeighboursAndDropTheOld(t *testing.T) {
	steps := rotated()
	key, _, _ := NewKey()
	for i, signing := range steps {
		for j, trusting := range steps {
			// The rotation whose keys sign at step i, and those that are trusted at step j.
			signer := (i + 1) / stages
			want := signer == j/stages || signer == (j+2)/stages
			verifiers := must(trusting.authorities("")).slots()
			for n, s := range must(signing.authorities("")).slots() {
				cert := must(ParseCert(must((*s.ca).Sign(key.Public(), Spec{Client: true}))))
				if got := (*verifiers[n].ca).Verify(cert, x509.ExtKeyUsageClientAuth) == nil; got != want {
					t.Errorf("%s of step %d is trusted at step %d: %v", s.name, i, j, got)
				}
				file := x509.NewCertPool()
				if file.AppendCertsFromPEM(trusting[s.name+".crt"]); !file.Equal((*verifiers[n].ca).Pool()) {
					t.Errorf("programs trust other CAs for %s than Postern does at step %d", s.name, j)
				}
			}
			signs := must(keyutil.MarshalPrivateKeyToPEM(must(ParseKey(signing[serviceKeyFile]))))
			if got := strings.Contains(string(publicPEM(trusting[serviceKeyFile])), string(publicPEM(signs))); got != want {
				t.Errorf("a service-account token of step %d is trusted at step %d: %v", i, j, got)
			}
			if slices.Contains(must(trusting.authorities("")).Pins(), token.HashCA(signing[ServerCAFile])) != (j >= i) {
				t.Errorf("step %d is wrong about step %d coming before it", j, i)
			}
		}
	}
	for _, name := range BundleFiles() {
		if strings.HasSuffix(name, ".key") && strings.Contains(string(steps[2][name]), string(steps[0][name])) {
			t.Errorf("the old %s is kept after its last use", name)
		}
	}
}

func TestAClientThatKnowsOnlyTheFirstCAStillVerifiesTheServer(t *testing.T) {
	steps, dir := rotated(), t.TempDir()
	if err := steps[0].Write(dir); err != nil {
		t.Fatal(err)
	}
	a, keeper := must(Open(dir)), NewKeeper(dir, 0, slog.New(slog.DiscardHandler))
	first := a.Server.Pool()
	leaf := must(keeper.Ensure("serving", a.Server, Spec{Hosts: []string{"localhost"}, Server: true}))
	agent := must(keeper.Ensure("agent", a.Agent, Spec{Client: true})).Certificate().Leaf
	for i, b := range steps {
		for _, err := range []error{b.Write(dir), a.Follow(b), keeper.RenewDue()} {
			if err != nil {
				t.Fatal(err)
			}
		}
		var state tls.ConnectionState
		for _, der := range leaf.Certificate().Certificate {
			state.PeerCertificates = append(state.PeerCertificates, must(x509.ParseCertificate(der)))
		}
		for _, roots := range []*x509.CertPool{first, a.Server.Pool()} {
			if _, err := state.PeerCertificates[0].Verify(ServerOptions(state, roots, "localhost")); err != nil {
				t.Errorf("step %d: %v", i, err)
			}
		}
		if a.Step() != Step(i) || !must(ReadBundle(dir)).Equal(b) || a.WasAgent(agent) != (i >= stages) {
			t.Errorf("step %d is not in force", i)
		}
	}
}

func TestBeginTakesAnOperatorsCAsOnlyIfTheyAreWholeAndNew(t *testing.T) {
	present, own := must(NewBundle()), must(NewBundle())
	given := Bundle{ServerCAFile: own[ServerCAFile], "server-ca.key": own["server-ca.key"]}
	if done := must(must(must(present.Begin(given)).Advance()).Advance()); string(done[ServerCAFile]) != string(own[ServerCAFile]) {
		t.Error("the given CA is not the one in force")
	}
	for want, given := range map[string]Bundle{
		"server-ca.crt and server-ca.key":       {ServerCAFile: own[ServerCAFile]},
		"service.key is the key that is in use": {serviceKeyFile: present[serviceKeyFile]},
		"agent-ca.key is missing or empty":      {"agent-ca.key": nil},
	} {
		if _, err := present.Begin(given); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzRotationFile(f *testing.F) {
	b := must(must(NewBundle()).Begin(nil))
	f.Add(b[rotationFile])
	f.Add([]byte(`{"step":2,"old":{"x":""},"new":{}}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if b[rotationFile] = text; b.Validate() != nil {
			return
		}
		if next, err := b.Advance(); err == nil && next.Step() != b.Step()+1 {
			t.Error("the next step does not follow")
		}
	})
}
