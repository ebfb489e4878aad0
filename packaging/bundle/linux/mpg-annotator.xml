<?xml version="1.0" encoding="UTF-8"?>
<mime-info xmlns="http://www.freedesktop.org/standards/shared-mime-info">
  <mime-type type="application/vnd.las">
    <comment>LAS point cloud</comment>
    <glob pattern="*.las"/>
  </mime-type>
  <mime-type type="application/vnd.laszip">
    <comment>LAZ point cloud</comment>
    <glob pattern="*.laz"/>
  </mime-type>
  <mime-type type="model/x-ply">
    <comment>PLY point cloud or mesh</comment>
    <glob pattern="*.ply"/>
  </mime-type>
  <mime-type type="model/e57">
    <comment>E57 point cloud</comment>
    <glob pattern="*.e57"/>
  </mime-type>
  <!-- Photo CD images and CUDA assembly use the next two suffixes as well. -->
  <mime-type type="model/x-pcd">
    <comment>PCD point cloud</comment>
    <glob pattern="*.pcd"/>
    <magic>
      <match type="string" offset="0" value="# .PCD"/>
    </magic>
  </mime-type>
  <mime-type type="model/x-ptx">
    <comment>PTX point cloud</comment>
    <glob pattern="*.ptx"/>
  </mime-type>
</mime-info>
