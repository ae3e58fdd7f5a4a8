package sdk_test

import (
	"fmt"

	"github.com/postern-project/postern/sdk"
	"github.com/postern-project/postern/sdk/sdktest"
)

func ExampleRegister() {
	// In a module, this call stands in func init.
	sdk.Register(func(r *sdk.Request) sdk.Decision {
		if r.Port == 22 {
			return sdk.Deny("no ssh from the control plane")
		}
		return sdk.Pass()
	})

	// The host does the rest.
	policy, _ := sdk.Configure(nil)
	fmt.Println(policy(sdktest.To("192.0.2.7:22")))
	fmt.Println(policy(sdktest.To("192.0.2.7:443")))
	_, err := sdk.Configure([]byte(`{"port":23}`))
	fmt.Println(err)
	// Output:
	// deny: no ssh from the control plane
	// pass
	// this policy takes no settings
}

func ExampleTunnelAny() {
	policy := func(r *sdk.Request) sdk.Decision {
		if r.Host == "printer.lab.example" {
			return sdk.TunnelAny("node-restriction.kubernetes.io/site=lab", "in the lab").OrDirect()
		}
		return sdk.Pass()
	}
	fmt.Println(policy(sdktest.To("printer.lab.example:631")))
	// Output: tunnel-any node-restriction.kubernetes.io/site=lab or direct: in the lab
}

func ExampleLabels() {
	r := sdktest.ToPod("payments", "api-0", 8443, map[string]string{"app": "api", "tier": "pci"})
	fmt.Println(r.Pod.Labels.Get("tier"), r.Pod.Labels.Has("canary"))
	fmt.Println(r.Pod.Labels.Contains(sdk.NewLabels(map[string]string{"app": "api"})))
	fmt.Println(r.Pod.Labels)
	// Output:
	// pci false
	// true
	// app=api,tier=pci
}
