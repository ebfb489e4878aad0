; The Inno Setup 6 script for a Windows installer of dist\mpg-annotator. NOT YET RUN.
; It installs for one user, and adds itself to "Open with" without taking any file type over.

#define Name "MPG Annotator"
#define Program "{app}\" + Name + ".exe"

[Setup]
AppName={#Name}
AppVerName={#Name}
SourceDir=..\..
OutputDir=dist
OutputBaseFilename=mpg-annotator-setup
DefaultDirName={autopf}\{#Name}
PrivilegesRequired=lowest
ArchitecturesAllowed=x64compatible
ArchitecturesInstallIn64BitMode=x64compatible
ChangesAssociations=yes
DisableProgramGroupPage=yes
InfoBeforeFile=NOTICES.md
UninstallDisplayIcon={#Program}

[Files]
Source: "dist\mpg-annotator\*"; DestDir: "{app}"; Flags: recursesubdirs ignoreversion

[Icons]
Name: "{autoprograms}\{#Name}"; Filename: "{#Program}"

[Registry]
Root: HKA; Subkey: "Software\Classes\MpgAnnotator.Scan"; ValueType: string; ValueData: "Point cloud"; Flags: uninsdeletekey
Root: HKA; Subkey: "Software\Classes\MpgAnnotator.Scan\DefaultIcon"; ValueType: string; ValueData: "{#Program},0"
Root: HKA; Subkey: "Software\Classes\MpgAnnotator.Scan\shell\open\command"; ValueType: string; ValueData: """{#Program}"" ""%1"""
Root: HKA; Subkey: "Software\Classes\.las\OpenWithProgids"; ValueType: string; ValueName: "MpgAnnotator.Scan"; Flags: uninsdeletevalue
Root: HKA; Subkey: "Software\Classes\.laz\OpenWithProgids"; ValueType: string; ValueName: "MpgAnnotator.Scan"; Flags: uninsdeletevalue
Root: HKA; Subkey: "Software\Classes\.ply\OpenWithProgids"; ValueType: string; ValueName: "MpgAnnotator.Scan"; Flags: uninsdeletevalue
Root: HKA; Subkey: "Software\Classes\.e57\OpenWithProgids"; ValueType: string; ValueName: "MpgAnnotator.Scan"; Flags: uninsdeletevalue
Root: HKA; Subkey: "Software\Classes\.pcd\OpenWithProgids"; ValueType: string; ValueName: "MpgAnnotator.Scan"; Flags: uninsdeletevalue
Root: HKA; Subkey: "Software\Classes\.ptx\OpenWithProgids"; ValueType: string; ValueName: "MpgAnnotator.Scan"; Flags: uninsdeletevalue
